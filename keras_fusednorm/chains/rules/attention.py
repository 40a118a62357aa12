"""The kernel takes the place of all between an attention layer's projections."""

import keras
from keras import layers, ops

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import Tensor
from keras_fusednorm.chains.known import Known, one_of
from keras_fusednorm.chains.rule import Call, Rule, Value, require
from keras_fusednorm.chains.rules.dropout import DropoutRule
from keras_fusednorm.chains.steps import Chain
from keras_fusednorm.ops import arguments
from keras_fusednorm.ops.attention import attend, misfit
from keras_fusednorm.ops.attention.op import Attention

_KNOWN_OPTIONS = {"key", "value", "attention_mask", "return_attention_scores", "use_causal_mask"}
_SOFTMAX = Known((layers.Softmax,), settings={"axis": one_of(-1, (-1,), (3,), [-1], [3])})


class AttentionRule(Rule):
    known = Known(
        (layers.MultiHeadAttention, layers.GroupQueryAttention),
        internals.ATTENTION_METHODS,
        options=(
            "num_heads", "key_dim", "value_dim", "head_dim", "num_query_heads",
            "num_key_value_heads", "dropout", "use_bias", "use_gate", "output_shape",
            "attention_axes", "sliding_window", "flash_attention",
        ),
        is_partial=True,
    )  # fmt: skip
    method = internals.ATTEND

    def why_stock(self, layer: keras.Layer) -> str | None:
        if not layer.built:
            return "it is not built yet"
        if why := self.known.why_not(layer):
            return why
        inside = internals.attention_of(layer)
        if inside is None:
            return "its attention is not the one that this package knows"
        if any(map(internals.is_more_than_its_call, (inside.softmax, inside.dropout))):
            return "its scores are looked at"
        if tuple(getattr(layer, "attention_axes", (1,))) != (1,):
            return "it attends over other axes than a sequence's"
        if why := _SOFTMAX.why_not(inside.softmax) or DropoutRule.known.why_not(inside.dropout):
            return f"in its softmax or its dropout, {why}"
        # With dropout the stock method returns the scores, though nobody has asked for them.
        knows_caller = type(layer).call.__module__.startswith(("keras.", "keras_hub."))
        if inside.has_dropout and not knows_caller:
            return "its own `call` may read the scores"
        return "it drops every score" if inside.dropout.rate == 1 else None

    def apply(self, call: Call) -> Chain:
        layer, options = call.operation, call.options
        inside = internals.attention_of(layer)
        assert inside is not None
        rate = float(inside.dropout.rate) if call.training and inside.has_dropout else 0.0
        is_causal = options.get("use_causal_mask", False)
        # With dropout Keras uses its `Softmax` layer, which gives zeros for a wholly masked row.
        op = Attention(inside.scale, bool(is_causal), rate=rate, averages=not inside.has_dropout)
        engine = call.engine(op)
        gives_scores = options.get("return_attention_scores") or inside.returns_scores
        require(not gives_scores, "it returns its scores")
        require(len(call.x.shape) == 4, "it attends over other axes than a sequence's")
        is_known = set(options) <= _KNOWN_OPTIONS and not isinstance(is_causal, Value)
        require(is_known, "it is given more arguments")
        given = {"query": call.x, "key": options["key"], "value": options["value"]}
        require(len({value.dtype for value in given.values()}) == 1, "it mixes dtypes")
        shapes = {name: value.shape for name, value in given.items()}
        if (mask := options.get("attention_mask")) is not None:
            require(isinstance(mask, Value) and mask.dtype, "its mask is no dense tensor")
            given["mask"] = mask
            shapes["mask"] = (
                (mask.shape[0], 1, *mask.shape[1:]) if len(mask.shape) == 3 else mask.shape
            )
        require(not misfit(shapes), "its shapes broadcast")

        def compute(*inputs: Tensor) -> tuple[Tensor, None]:
            tensors = dict(zip(shapes, inputs))
            if "mask" in tensors:
                tensors["mask"] = _as_booleans(tensors["mask"], inside.has_dropout)
            return attend(engine, op, tensors, rate and inside.dropout.seed_generator), None

        slots = [value.slot() for value in given.values()]
        return call.by_function(
            compute, slots, engine, "attention + dropout" if rate else "attention"
        )


def _as_booleans(mask: Tensor, has_dropout: bool) -> Tensor:
    if arguments.dtype_of(mask) != "bool":
        # Keras reads a mask of numbers in one way with dropout, and in another without.
        mask = ops.greater(mask, 0.5) if has_dropout else ops.not_equal(mask, 0)
    return mask[:, None] if len(mask.shape) == 3 else mask
