"""Dropout chooses its values at once, and waits for an Add and a layer norm to apply that."""

from keras import layers, ops

from keras_fusednorm.backend import backend
from keras_fusednorm.chains.known import Known, is_number, one_of
from keras_fusednorm.chains.pending import Pending
from keras_fusednorm.chains.report import Part
from keras_fusednorm.chains.rule import Call, Declined, Result, Rule
from keras_fusednorm.ops import dropout

_ROW_NORMS = (layers.LayerNormalization, layers.RMSNormalization)


class Dropout(Rule):
    known = Known((layers.Dropout,), settings={"rate": is_number, "noise_shape": one_of(None)})

    def apply(self, call: Call) -> Result:
        layer = call.operation
        if call.x.has_mask or not call.is_in_own_dtype():
            return Declined()
        if not call.training or layer.rate == 0:
            return call.x.tensor()
        if layer.rate == 1 or not call.may_wait_for(_ROW_NORMS):
            return Declined()
        engine, x = call.engine("layer_norm"), call.x.tensor()
        if engine is None or call.why_framework_wins(engine) or not backend.is_contiguous(x):
            return Declined()
        kept = backend.kept(ops.shape(x), call.x.dtype, layer.rate, layer.seed_generator)
        step = dropout.Dropout(kept, float(layer.rate))
        return Pending(x).then(Part(layer, "dropout"), dropout=step)
