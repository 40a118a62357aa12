"""Compares what a file records of its layers with the model's own settings."""

import math
from collections.abc import Iterator
from typing import Any

import keras
from keras import layers

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.weights.checks import activations, padding
from keras_fusednorm.weights.contents import OLD_HARD_SIGMOID, Contents, SavedLayer
from keras_fusednorm.weights.doubts import Doubt, Kind
from keras_fusednorm.weights.pairing import Pair
from keras_fusednorm.weights.targets import LOOKUPS, Target
from keras_fusednorm.weights.wiring import CODE, Call, Wiring

_Difference = tuple[Kind, str]
# These change what a layer computes, and need not change the shapes of its weights.
_SETTINGS = (
    "strides", "dilation_rate", "output_padding", "groups", "data_format", "pool_size",
    "rms_scaling", "scale", "center", "mask_zero", "invert", "score_mode",
)  # fmt: skip
_UNLIKE_KINDS = frozenset({
    "LayerNormalization", "GroupNormalization", "RMSNormalization", "Dense", "Embedding",
    *(f"{name}{rank}D{end}" for rank in "123" for name, end in
      (("Conv", ""), ("Conv", "Transpose"), ("DepthwiseConv", ""))),
})  # fmt: skip
_ABSENT = object()
_NO_VERSION = (
    "the file does not show whether Keras 2 or Keras 3 wrote it, and their hard_sigmoid differs. "
    "If it was Keras 2, save the model there as .h5 or .keras."
)


def doubts(contents: Contents, pairs: list[Pair], wiring: Wiring) -> Iterator[Doubt]:
    has_masks = any(call.get("mask_zero") or call.kind == "Masking" for call in wiring.calls)
    for pair in pairs:
        target, saved = pair.target, pair.saved
        if target.recurrent:
            found = [*_of_cell(target, saved, contents)]
            found += _of_masked_cell(target, contents) if has_masks else []
        else:
            calls = wiring.calls_of(target.layer) or [
                Call(type(target.layer).__name__, target.layer)
            ]
            found = [*_of_layer(calls[0], saved), *_of_sequels(calls, saved)]
        if contents.is_by_position and not contents.keras_version and _has_hard_sigmoid(target):
            found.append(("activation", _NO_VERSION))
        yield from (Doubt(kind, target.label, text) for kind, text in found)
    for call in wiring.calls if contents.has_early_semantics else ():
        if call.kind == "UpSampling2D" and call.get("interpolation") == "bilinear":
            text = "the file's Keras had no half-pixel centres. `load_model` rebuilds that."
            yield Doubt("setting", call.operation.name, text)


def of_vocabularies(contents: Contents, model: keras.Layer, wiring: Wiring) -> Iterator[Doubt]:
    paths = internals.h5_paths(model) if contents.vocabularies else {}
    for layer in (call.operation for call in wiring.calls if isinstance(call.operation, LOOKUPS)):
        saved = contents.vocabularies.get(paths.get(id(layer), ""))
        if (
            saved is not None
            and saved.decode(errors="replace").splitlines()
            != "\n".join(map(str, layer.get_vocabulary())).splitlines()
        ):
            text = (
                "the file has another vocabulary. Call `set_vocabulary` first, or use `load_model`."
            )
            yield Doubt("setting", layer.name, text)


def _has_hard_sigmoid(target: Target) -> bool:
    functions = (
        getattr(target.layer, name, None) for name in ("activation", "recurrent_activation")
    )
    return any(function is keras.activations.hard_sigmoid for function in functions)


def _unlike(name: str, theirs: Any, ours: Any) -> str:
    return f"the file's {name} is {theirs}, and the model's is {ours}."


def _of_layer(ours: Call, saved: SavedLayer) -> Iterator[_Difference]:
    theirs = saved.call or Call(saved.kind, config=saved.settings)
    if theirs.kind != ours.kind and {theirs.kind, ours.kind} <= _UNLIKE_KINDS:
        yield "setting", _unlike("layer", f"a {theirs.kind}", f"a {ours.kind}")
        return
    epsilons = theirs.get("epsilon"), ours.get("epsilon")
    if all(isinstance(value, float) for value in epsilons) and not math.isclose(
        *epsilons, rel_tol=1e-2
    ):
        yield "epsilon", _unlike("epsilon", *(f"{value:g}" for value in epsilons))
    if theirs.get("axis") is not None and ours.get("axis") is not None:
        axes = [_axes(side.get("axis"), len(ours.input_shape)) for side in (theirs, ours)]
        if axes[0] != axes[1]:
            yield "setting", _unlike("axis", theirs.get("axis"), ours.get("axis"))
    yield from _of_window(theirs, ours, saved.flipped)


def _axes(axis: Any, rank: int) -> list[int]:
    return sorted(each % rank if rank else each for each in keras.tree.flatten(axis))


def _of_window(theirs: Call, ours: Call, in_theano: bool) -> Iterator[_Difference]:
    yield from (("setting", _unlike(*found)) for found in unlike_settings(theirs, ours))
    if not padding.axes_of(theirs, ()):
        if in_theano and ours.get("padding") == "same":  # Its file has weights alone.
            theirs = Call(ours.kind, ours.operation, sources=ours.sources)
        else:
            return
    if any(source.kind == CODE for source in ours.sources) and theirs.get("padding") == ours.get(
        "padding"
    ):
        theirs = Call(ours.kind, ours.operation)  # The code may add the zeros that the file does.
    shape = padding.unpadded_shape(ours)
    recorded, own = padding.of(theirs, shape, in_theano), padding.of(ours, shape)
    is_transposed = in_theano and "Transpose" in ours.kind and theirs.get("padding") == "same"
    if recorded != own or (
        is_transposed and any(a.stride > 1 or a.span % 2 == 0 for a in padding.axes_of(ours, shape))
    ):
        name = "padding" + ", as Theano applied it," * in_theano
        yield (
            "padding",
            _unlike(name, f"{theirs.get('padding')} {recorded}", f"{ours.get('padding')} {own}"),
        )


def unlike_settings(theirs: Call, ours: Call) -> Iterator[tuple[str, Any, Any]]:
    """The name and the two values of each that both sides have, and that differs."""
    for name in _SETTINGS:
        recorded, own = theirs.get(name, _ABSENT), ours.get(name, _ABSENT)
        if not (_is_plain(recorded) and _is_plain(own)) or (name == "strides" and recorded is None):
            continue
        # A lone number stands for the same on each axis.
        rank = max(len(keras.tree.flatten(value)) for value in (recorded, own))
        if padding.for_each_axis(recorded, rank) != padding.for_each_axis(own, rank):
            yield name, recorded, own


def _is_plain(value: Any) -> bool:
    return all(isinstance(item, int | float | str | None) for item in keras.tree.flatten(value))


def _of_sequels(calls: list[Call], saved: SavedLayer) -> Iterator[_Difference]:
    """Of the activations after a layer, and of the pooling after those."""
    ours = activations.sequel(calls[0])
    if saved.call is None and "activation" not in saved.settings:
        if saved.is_old and "hard_sigmoid" in ours.following:
            yield "activation", _unlike("activation", OLD_HARD_SIGMOID, "hard_sigmoid")
        return
    theirs = activations.sequel(
        saved.call or Call(saved.kind, config=saved.settings, is_old=saved.is_old)
    )
    if len(calls) > 1:  # The config does not keep a layer's calls apart.
        ours = activations.Sequel(ours.own, [], None)
    if (
        theirs.own == [OLD_HARD_SIGMOID]
        and calls[0].get("activation") is keras.activations.hard_sigmoid
    ):
        theirs = theirs._replace(own=["hard_sigmoid"])  # The weights are scaled to make up for it.
    if activations.differ(theirs, ours):
        names = (" then ".join(side.steps) or activations.LINEAR for side in (theirs, ours))
        yield "activation", _unlike("activation", *names)
    if theirs.end and ours.end and "Pooling" in theirs.end.kind and "Pooling" in ours.end.kind:
        # A new head often pools the whole image, where the old one did not.
        if "Global" in theirs.end.kind + ours.end.kind:
            return
        if theirs.end.kind != ours.end.kind:
            yield "setting", _unlike("next layer", theirs.end.kind, ours.end.kind)
        for kind, text in _of_window(theirs.end, ours.end, saved.flipped):
            yield kind, f"in the pooling after it, {text}"


def _of_cell(target: Target, saved: SavedLayer, contents: Contents) -> Iterator[_Difference]:
    cell = Call(type(target.layer).__name__, target.layer)
    for name in ("activation", "recurrent_activation"):
        if name in saved.settings and cell.get(name) is not None:
            theirs = activations.name_of(saved.settings[name], saved.is_old)
            ours = activations.name_of(cell.get(name))
            # Whatever enters the old hard_sigmoid was scaled, but for an LSTM's carry.
            is_carry = name == "activation" and "LSTM" in cell.kind
            if theirs != ours and (
                (theirs, ours) != (OLD_HARD_SIGMOID, "hard_sigmoid") or is_carry
            ):
                yield "activation", _unlike(name, theirs, ours)

    gates = cell.get("recurrent_activation")
    had_hard_gates = (0,) < contents.keras_version < (
        2,
        3,
    ) and "recurrent_activation" not in saved.settings
    if had_hard_gates and gates is not None and activations.name_of(gates) == "sigmoid":
        yield (
            "activation",
            (
                "the file is from before Keras 2.3, whose default gates were hard_sigmoid, and the "
                "model's are sigmoid. Unless the old model chose sigmoid, build this one with "
                'recurrent_activation="hard_sigmoid".'
            ),
        )
    if saved.settings.get("reverses", target.reverses) != target.reverses:
        yield "setting", _unlike("go_backwards", not target.reverses, target.reverses)
    if target.backward and saved.settings.get("merge_mode", _merge_mode(target)) != _merge_mode(
        target
    ):
        yield "setting", _unlike("merge_mode", saved.settings["merge_mode"], _merge_mode(target))
    yield from _of_window(Call(saved.kind, config=saved.settings), cell, saved.flipped)


def _merge_mode(target: Target) -> str | None:
    wrapper = target.enclosing(layers.Bidirectional)
    return "concat" if wrapper is None else wrapper.merge_mode


def _of_masked_cell(target: Target, contents: Contents) -> Iterator[_Difference]:
    wrapper = target.enclosing(layers.Bidirectional) or target.layer
    if contents.has_early_semantics and target.backward and wrapper.return_sequences:
        yield (
            "setting",
            (
                "at a masked step, this file's Keras repeated the last output of a bidirectional "
                "layer, and Keras 3 gives zeros. It matters only to a layer that ignores the mask. "
                "`load_model` rebuilds the old outputs."
            ),
        )
