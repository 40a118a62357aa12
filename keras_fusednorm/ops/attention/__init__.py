"""Scaled dot-product attention on tensors."""

import dataclasses
from typing import Any

from keras import ops

from keras_fusednorm import engines
from keras_fusednorm.backend import Tensor, Tensors, backend
from keras_fusednorm.engines.base import Engine
from keras_fusednorm.ops import arguments
from keras_fusednorm.ops.attention.op import Attention
from keras_fusednorm.ops.dropout.op import choose


@backend.untraced
def attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    scale: float | None = None,
    is_causal: bool = False,
    flash_attention: bool | None = None,
    attn_logits_soft_cap: float | None = None,
    *,
    dropout: float = 0.0,
    seed: Any = None,
    training: bool = True,
    engine: str = "auto",
) -> Tensor:
    """Computes `softmax(scale * query @ key.T + bias) @ value`, without storing the scores.

    The arguments are those of `keras.ops.dot_product_attention`, and as there, a query that sees no
    key gives the mean of the values.

    Args:
        query: Of shape (batch, queries, heads, size).
        key: Of shape (batch, keys, key heads, size). The key heads must divide the heads.
        value: Of shape (batch, keys, key heads, value size).
        bias: Added to the scores. It broadcasts to (batch, heads, queries, keys).
        mask: True where a query sees a key. It broadcasts likewise.
        scale: By default, one over the square root of `size`.
        is_causal: Whether query i sees only the keys up to i.
        flash_attention: Passed on to Keras, where the framework's own attention runs.
        attn_logits_soft_cap: If given, a scaled product `s` becomes `cap * tanh(s / cap)`.
        dropout: The share of the weights to drop in training, as `keras.random.dropout` would.
        seed: For the dropout: a `keras.random.SeedGenerator`, or an integer.
        training: False drops nothing, and traces plain ops into a graph that may be exported.
        engine: "auto", or the name of an engine.

    Returns:
        A tensor of shape (batch, queries, heads, value size).
    """
    query = arguments.floats("query", query)
    dtype = arguments.dtype_of(query)
    tensors = {"query": query}
    for name, given in (("key", key), ("value", value)):
        tensors[name] = arguments.as_tensor(arguments.floats(name, given), dtype)
    tensors |= arguments.tensors({"bias": bias}, arguments.at_least_float32(dtype))
    tensors |= arguments.tensors({"mask": mask}, "bool")
    if problem := misfit({name: tuple(tensor.shape) for name, tensor in tensors.items()}):
        raise ValueError(problem)
    if not 0 <= arguments.check_number("dropout", dropout) < 1:
        raise ValueError(f"`dropout` must be at least 0, and below 1. Received: dropout={dropout}.")
    cap = attn_logits_soft_cap
    op = Attention(
        query.shape[3] ** -0.5 if scale is None else arguments.check_number("scale", scale),
        bool(is_causal),
        0.0 if cap is None else arguments.check_number("attn_logits_soft_cap", cap, 0),
        float(dropout) if training else 0.0,
    )
    chosen = engines.choose(engine, op, query, training)
    is_kerases_case = not (op.rate or op.cap) and (bias is None or mask is None)
    has_one_size = query.shape[3] == tensors["value"].shape[3]
    if engine == "auto" and backend.site(query).on_gpu and is_kerases_case and has_one_size:
        return ops.dot_product_attention(
            **_with_four_axes(tensors),
            scale=op.scale,
            is_causal=op.is_causal,
            flash_attention=flash_attention,
        )
    return attend(chosen, op, tensors, seed)


def attend(engine: Engine, op: Attention, tensors: Tensors, seed: Any) -> Tensor:
    """For tensors that fit each other."""
    tensors = _with_four_axes(tensors)
    for name in ("key", "value", "key"):
        tensors["query"], tensors[name] = backend.broadcast_batches(tensors["query"], tensors[name])
    if op.rate:
        batch, length, heads, _ = ops.shape(tensors["query"])
        shape = (batch, heads, length, ops.shape(tensors["key"])[1])
        tensors["kept"] = choose(engine, shape, arguments.dtype_of(tensors["query"]), op.rate, seed)
    if "bias" in tensors and None in tuple(tensors["bias"].shape):
        # Its gradient is summed over the axes of size 1, so those have to be known.
        batch, length, heads, _ = ops.shape(tensors["query"])
        whole = (batch, heads, length, ops.shape(tensors["key"])[1])
        sizes = [1 if size == 1 else full for size, full in zip(tensors["bias"].shape, whole)]
        tensors["bias"] = ops.broadcast_to(tensors["bias"], sizes)
    per_score = arguments.only(tensors, "mask", "bias")
    unbatched = tuple(name for name, tensor in per_score.items() if tensor.shape[0] == 1)
    return engine.run(dataclasses.replace(op, unbatched=unbatched), tensors)["y"]


def misfit(given: dict[str, tuple[Any, ...]]) -> str | None:
    """What is wrong with the shapes, as far as they are known."""
    query, key, value = shapes = [given[n] for n in ("query", "key", "value")]
    received = f"Received: query {query}, key {key}, value {value}."
    if any(len(shape) != 4 or not all(shape[2:]) for shape in shapes):
        return (
            "`query`, `key` and `value` must have shape (batch, length, heads, size), with a known "
            f"count of heads and size, of at least 1. {received}"
        )
    if query[3] != key[3]:
        return f"The heads of `query` and `key` must have the same size. {received}"
    if key[2] != value[2] or query[2] % key[2] or len({key[1], value[1]} - {None}) > 1:
        return (
            "`key` and `value` must have the same length and count of heads, and that count must "
            f"divide the query's. {received}"
        )
    batches = {query[0], key[0], value[0]} - {1}
    if len(batches - {None}) > 1:
        return f"`query`, `key` and `value` must have the same batch size. {received}"
    scores = (batches.pop() if batches else 1, query[2], query[1], key[1])
    for name, shape in arguments.only(given, "mask", "bias").items():
        pairs = zip(shape[::-1], scores[::-1])
        if len(shape) > 4 or any(
            full is not None and n not in (1, None, full) for n, full in pairs
        ):
            return (
                f"`{name}` must broadcast to (batch, heads, queries, keys), which is {scores}. "
                f"Received: {shape}."
            )
    return None


def _with_four_axes(tensors: Tensors) -> Tensors:
    return {
        name: tensor if len(tensor.shape) == 4 else tensor[(None,) * (4 - len(tensor.shape))]
        for name, tensor in tensors.items()
    }
