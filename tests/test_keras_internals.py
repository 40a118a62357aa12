"""The private parts of Keras behave as `_keras_internals` expects. A failure names what moved."""

import io
import zipfile

import h5py
import keras
import numpy as np
import pytest
from keras import layers

import keras_fusednorm as kf
from keras_fusednorm import _keras_internals as internals
from keras_fusednorm._private import Missing
from tests.helpers import array, assert_close, dtype_of, python, stack


class Block(keras.Layer):
    def __init__(self):
        super().__init__()
        self.parts, self._last = [layers.Dense(2), layers.Dense(2)], layers.Dense(2)
        self.gain, self.seen = self.add_weight((2,), "ones"), []

    def call(self, x, training=None):
        self.seen.append((internals.outermost_layer().name, internals.training_flag({})))
        return self._last(self.parts[1](self.parts[0](x))) * self.gain


def test_every_private_name_is_there():
    assert [value.reason for value in vars(internals).values() if isinstance(value, Missing)] == []


def test_layers_and_variables():
    model = stack((2,), block := Block(), norm := layers.BatchNormalization())
    assert internals.sublayers(model) == [block, norm]
    assert list(map(id, internals.own_weights(norm))) == list(map(id, norm.weights))
    assert {"parts.0", "parts.1", "last", "gain"} <= set(internals.attribute_names(block).values())
    assert vars(norm)[internals.TRAINABLE] and hasattr(norm, internals.SET_ATTRIBUTE_HOOK)
    assert internals.snake_case("RMSNormalization") == "rms_normalization"
    (adam := keras.optimizers.Adam(use_ema=True)).build(norm.trainable_weights)
    assert len(internals.trained_variables(adam)) == len(getattr(adam, internals.MOVING_AVERAGES))


def test_calls():
    model = stack((2,), block := Block())
    model(array((1, 2)), training=True)
    assert tuple(block.seen[-1]) == (model.name, True)
    assert not internals.is_rematerialized(block) and not internals.is_watched(block)
    with keras.RematScope():
        assert internals.is_rematerialized(layers.Dense(2))
    with keras.StatelessScope(), internals.outside_scopes():
        assert_close(keras.Variable("ones", (1,)), np.ones(1))


def test_the_context_of_a_call():
    assert internals.shows_call_context() and internals.call_context() is None


def test_a_stamp_changes_with_a_layers_children():
    stamp = internals.children_stamp(model := stack((2,), layers.Dense(2)))
    assert internals.children_stamp(model) == stamp
    model.add(layers.ReLU())
    assert internals.children_stamp(model) != stamp


def test_variables_under_mixed_precision():
    stack((2,), dense := layers.Dense(2, dtype="mixed_float16"))
    with internals.autocast_as(dense):
        assert dtype_of(dense.kernel.value) == "float16"
        assert dtype_of(internals.raw_value(dense.kernel)) == "float32"


def test_a_twin_is_kept_from_the_loaders_record_of_shared_objects():
    from keras.src.saving import serialization_lib

    def recorded(make):
        with serialization_lib.ObjectSharingScope():
            make()
            configs = internals._get_global("shared_objects/id_to_config_map")
        return "GRU" in {config["class_name"] for config in configs.values()}

    assert recorded(lambda: layers.Bidirectional(layers.GRU(2)))
    assert not recorded(lambda: kf.PackedGRU(2, 2, bidirectional=True).build((None, 3, 2)))


def test_masks():
    x = layers.Masking()(keras.ops.ones((1, 2, 3)))
    internals.set_mask(y := x + 1, internals.mask_of(x))
    assert internals.mask_of(y).shape == (1, 2)


def test_graphs():
    model = stack((2,), first := layers.Dense(2), second := layers.ReLU())
    graph = internals.functional_of(model)
    assert hasattr(graph, internals.RUN_GRAPH) and len(internals.input_layer_of(model)) == 1
    assert [node.operation for node in internals.nodes(graph)] == [first, second]
    assert list(internals.build_shapes(first).values()) == [(None, 2)]
    assert keras.tree.flatten(internals.outputs_of(graph)) == graph.outputs
    values = {id(keras.tree.flatten(internals.inputs_of(graph))[0]): array((1, 2))}
    y = internals.call_node(internals.nodes(graph)[0], values, lambda layer: layer)
    assert_close(y, first(array((1, 2))))


def test_a_frozen_layer_knows_what_it_would_train():
    stack((2,), norm := layers.BatchNormalization(trainable=False))
    assert [variable.name for variable in internals.could_train(norm)] == ["gamma", "beta"]


def test_variables_without_memory():
    with keras.StatelessScope(initialize_variables=False), internals.unborn_variables() as made:
        stack((10**6,), layers.Dense(10**6))
    assert [tuple(variable.shape) for variable in made] == [(10**6, 10**6), (10**6,)]


def test_copies():
    (dense := layers.Dense(2, kernel_regularizer="l2"))(keras.Input((2,)))
    alias, copy = internals.alias_of(dense), internals.copy_of_variable(dense.kernel)
    assert alias.kernel is dense.kernel and not hasattr(alias, "output")
    assert copy is not dense.kernel and copy.regularizer is dense.kernel.regularizer
    internals.inherit(blank := internals.blank_like(dense), dense, lambda item: item)
    assert_close(blank(array((1, 2))), dense(array((1, 2))))


@pytest.mark.parametrize("kind", [layers.MultiHeadAttention, layers.GroupQueryAttention])
def test_attention(kind):
    layer = kind(2, 16, dropout=0.5) if kind is layers.MultiHeadAttention else kind(16, 2, 1, 0.5)
    x, seen = array((1, 3, 4)), []
    layer(x, x)
    inside = internals.attention_of(layer)
    assert (inside.scale, inside.dropout.rate, inside.has_dropout) == (0.25, 0.5, True)
    stock = getattr(layer, internals.ATTEND)
    vars(layer)[internals.ATTEND] = lambda *a, **k: seen.append(a[0].shape) or stock(*a, **k)
    layer(x, x)
    assert list(map(tuple, seen)) == [(1, 3, 2, 16)]


def test_files():
    model = stack((3, 2), Block(), layers.Bidirectional(layers.GRU(2)))
    internals.save_model(model, archive := io.BytesIO())
    paths = internals.h5_paths(model)
    with h5py.File(zipfile.ZipFile(archive).open("model.weights.h5")) as file:
        assert len(paths) == 10 and all(f"{path}/vars" in file for path in paths.values())


@pytest.mark.slow
@pytest.mark.portable
def test_a_missing_hook_costs_only_the_feature_that_needs_it():
    result = python(
        """
        import keras, numpy as np
        from keras.src.saving import saving_lib
        del saving_lib._walk_saveable
        import keras_fusednorm as kf
        model = keras.Sequential([keras.Input((3,)), kf.FusedBatchNormalization()])
        print(model(np.ones((2, 3))).shape[1])
        kf.to_state_dict(model)
        """,
        check=False,
    )
    assert result.stdout == "3\n" and "_walk_saveable`, which this release" in result.stderr
