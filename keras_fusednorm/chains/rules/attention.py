"""The kernel takes the place of all between an attention layer's projections."""

import keras
from keras import layers, ops

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.chains import binding, report
from keras_fusednorm.chains.known import Known, one_of
from keras_fusednorm.chains.report import Part
from keras_fusednorm.chains.rule import Call, Declined, Result, Rule
from keras_fusednorm.chains.rules.dropout import Dropout
from keras_fusednorm.ops import arguments
from keras_fusednorm.ops.attention import attend, misfit
from keras_fusednorm.ops.attention.op import Attention

_KNOWN_OPTIONS = {"key", "value", "attention_mask", "return_attention_scores", "use_causal_mask"}
_SOFTMAX = Known((layers.Softmax,), settings={"axis": one_of(-1, (-1,), (3,), [-1], [3])})


class MultiHeadAttention(Rule):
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
    is_derived = False

    def op_of(self, layer: keras.Layer) -> str:
        return "attention"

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
        if why := _SOFTMAX.why_not(inside.softmax) or Dropout.known.why_not(inside.dropout):
            return f"in its softmax or its dropout, {why}"
        # With dropout the stock method returns the scores, though nobody has asked for them.
        knows_caller = type(layer).call.__module__.startswith(("keras.", "keras_hub."))
        if inside.has_dropout and not knows_caller:
            return "its own `call` may read the scores"
        return "it drops every score" if inside.dropout.rate == 1 else None

    def apply(self, call: Call) -> Result:
        layer, options = call.operation, binding.finished(call.options)
        inside, engine = internals.attention_of(layer), call.engine("attention", derived=False)
        assert inside is not None
        if engine is None:
            return Declined()
        if options.get("return_attention_scores") or inside.returns_scores:
            return Declined("it returns its scores")
        if why := call.why_framework_wins(engine):
            return Declined(why)
        tensors = {"query": call.x.tensor(), "key": options["key"], "value": options["value"]}
        if len(call.x.shape) != 4:
            return Declined("it attends over other axes than a sequence's")
        if set(options) - _KNOWN_OPTIONS:
            return Declined("it is given more arguments")
        if len({arguments.dtype_of(tensor) for tensor in tensors.values()}) > 1:
            return Declined("it mixes dtypes")
        if (mask := options.get("attention_mask")) is not None:
            mask = arguments.as_tensor(mask)
            if arguments.dtype_of(mask) != "bool":
                # Keras reads a mask of numbers in one way with dropout, and in another without.
                mask = ops.greater(mask, 0.5) if inside.has_dropout else ops.not_equal(mask, 0)
            tensors["mask"] = ops.expand_dims(mask, 1) if len(mask.shape) == 3 else mask
        if misfit(tensors):
            return Declined("its shapes broadcast")

        training = internals.training_flag({}) if call.training is None else call.training
        rate = float(inside.dropout.rate) if training and inside.has_dropout else 0.0
        is_causal = bool(options.get("use_causal_mask"))
        # With dropout Keras uses its `Softmax` layer, which gives zeros for a wholly masked row.
        op = Attention(inside.scale, is_causal, rate=rate, averages=not inside.has_dropout)
        parts = [Part(layer, "attention", leads=True), *[Part(None, "dropout")] * (rate > 0)]
        report.ran(parts, engine.name)
        return attend(engine, op, tensors, rate and inside.dropout.seed_generator), None
