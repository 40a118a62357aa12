"""The names under which PyTorch's models keep an attention layer's four projections."""

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from keras_fusednorm.weights.contents import Shape, Stored, derive, split
from keras_fusednorm.weights.targets import PROJECTIONS


class Style(NamedTuple):
    """Each projection's keys, after the attention module's name. Equal keys share one tensor."""

    weights: tuple[str, ...]
    biases: tuple[str | None, ...]


def _of_modules(*modules: str) -> Style:
    return Style(*(tuple(f"{name}.{role}" for name in modules) for role in ("weight", "bias")))


PACKED = Style(
    ("in_proj_weight",) * 3 + ("out_proj.weight",), ("in_proj_bias",) * 3 + ("out_proj.bias",)
)
# `nn.MultiheadAttention` keeps its matrices apart if the key or the value has another width.
UNEQUAL = Style(
    ("q_proj_weight", "k_proj_weight", "v_proj_weight", "out_proj.weight"), PACKED.biases
)
SEPARATE = _of_modules("q_proj", "k_proj", "v_proj", "out_proj")

_INPUTS = [
    *([name] * 3 for name in ("qkv", "qkv_proj", "c_attn", "in_proj")),
    *([f"{owner}.{name}" for name in PROJECTIONS[:3]] for owner in ("self", "attention")),
    *(
        [pattern.format(letter) for letter in "qkv"]
        for pattern in ("{}", "{}_proj", "{}_lin", "{}_linear", "linear_{}",
                        "to_{}", "w{}", "w_{}", "W_{}", "fc_{}")
    ),
    *([f"{name}{end}" for name in PROJECTIONS[:3]] for end in ("", "_proj", "_dense")),
]  # fmt: skip
_OUTPUTS = (
    "out_proj", "o_proj", "out_lin", "output.dense", "attention_output", "c_proj", "proj", "o",
    "out", "wo", "w_o", "W_o", "to_out.0", "to_out", "linear_out", "out_linear", "fc_o", "fc_out",
    "output", "output_proj", "output_dense", "dense",
)  # fmt: skip
_STYLES = [
    PACKED,
    UNEQUAL,
    *(_of_modules(*inputs, output) for inputs in _INPUTS for output in _OUTPUTS),
]


def find(tensors: Mapping[str, Stored]) -> Iterator[tuple[str, Style]]:
    """Each attention module's name, with its final dot, and how it spells its projections."""
    taken = set()
    for query in dict.fromkeys(style.weights[0] for style in _STYLES):
        styles = [style for style in _STYLES if style.weights[0] == query]
        for key in tensors:
            if key in taken or not f".{key}".endswith(f".{query}"):
                continue
            owner = key.removesuffix(query)
            for style in styles:
                if all(_is_matrix(tensors.get(owner + name)) for name in style.weights):
                    taken.add(key)
                    biases = tuple(b if f"{owner}{b}" in tensors else None for b in style.biases)
                    yield owner, Style(style.weights, biases)
                    break


def projections(
    owner: str, style: Style, tensors: Mapping[str, Stored]
) -> Iterator[dict[str, Stored]]:
    """The weight and the bias of each, as an `nn.Linear` would hold them."""
    width = tensors[owner + style.weights[-1]].shape[1]
    for index in range(len(PROJECTIONS)):
        weights = {"weight": _share(tensors, owner, style.weights, index, width)}
        if style.biases[index]:
            weights["bias"] = _share(tensors, owner, style.biases, index, width)
        elif any(style.biases):  # Keras's layer has all four biases, or none.
            shape = weights["weight"].shape[:1]
            weights["bias"] = Stored(
                weights["weight"].keys, shape, functools.partial(np.zeros, shape)
            )
        yield weights


def usual_style(shapes: list[Shape]) -> Style:
    """`nn.MultiheadAttention`'s, if it could hold matrices of these shapes."""
    query, _, _, output = shapes
    if len({*query, *output, *(shape[0] for shape in shapes)}) > 1:
        return SEPARATE
    return PACKED if len(set(shapes)) == 1 else UNEQUAL


def path_of(owner: str, style: Style, index: int) -> str:
    """A projection's own module, if it has one. Otherwise Keras's name stands in."""
    module = style.weights[index].rpartition(".")[0]
    is_own = module and style.weights.count(style.weights[index]) == 1
    return "/".join(split(owner + (module if is_own else PROJECTIONS[index])))


def _is_matrix(stored: Stored | None) -> bool:
    return stored is not None and len(stored.shape) == 2


def _share(
    tensors: Mapping[str, Stored], owner: str, keys: tuple[str | None, ...], index: int, width: int
) -> Stored:
    """The queries are as wide as what the output projects. Keys and values may have fewer heads."""
    whole = tensors[f"{owner}{keys[index]}"]
    if keys.count(keys[index]) == 1:
        return whole
    total = whole.shape[0]
    edges = (0, width, (width + total) // 2, total)
    start, end = edges[index : index + 2]
    return derive((end - start, *whole.shape[1:]), lambda value: value[start:end], whole)
