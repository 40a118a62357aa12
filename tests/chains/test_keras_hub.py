"""keras_hub's backbones, small and with random weights."""

import importlib

import keras
import numpy as np
import pytest

import keras_fusednorm as kf
from keras_fusednorm.chains import declared
from keras_fusednorm.ops import activations
from tests.helpers import assert_close, assert_same, joined, normal, scramble, with_gradients

models = pytest.importorskip("keras_hub", exc_type=ImportError).models

TEXT = {"vocabulary_size": 11, "num_layers": 2, "hidden_dim": 16, "intermediate_dim": 32}
GROUPED = {**TEXT, "num_query_heads": 2, "num_key_value_heads": 1}
BACKBONES = {
    "ResNet": lambda: models.ResNetBackbone(
        [8], [3], [64, 8], [1, 1], [1, 2], "bottleneck_block", image_shape=(32, 32, 3)
    ),
    "ViT": lambda: models.ViTBackbone((32, 32, 3), 8, 2, 2, 16, 32),
    "BERT": lambda: models.BertBackbone(**TEXT, num_heads=2, dropout=0.0),
    "GPT-2": lambda: models.GPT2Backbone(**TEXT, num_heads=2, dropout=0.0),
    "Llama": lambda: models.LlamaBackbone(**GROUPED),
    "Gemma": lambda: models.GemmaBackbone(**GROUPED, head_dim=8),
}


def inputs_for(model):
    if not isinstance(model.input, dict):
        return normal((2, 32, 32, 3))
    ids = np.array([[1, 5, 3, 0], [2, 7, 0, 0]], "int32")
    values = {"token_ids": ids, "segment_ids": 0 * ids, "padding_mask": np.int32(ids > 0)}
    return {name: keras.ops.array(values[name]) for name in model.input}


@pytest.mark.parametrize("name", BACKBONES)
def test_accelerate(native, ran, name, tmp_path):
    model = BACKBONES[name]()
    x = inputs_for(model)

    def step():
        return with_gradients(lambda: joined(model(x, training=True)), [], model.trainable_weights)

    expected = step()
    kf.accelerate(model, "native")
    ran.clear()
    assert_close(step(), expected, 2e-4)
    rows = kf.explain(model).rows
    assert {row.engine for row in rows if not row.layer.endswith("embedding")} == {"native"}
    assert sum(op == "attention" for _, op in ran) == (2 if name in ("ViT", "BERT", "GPT-2") else 0)
    model.save(tmp_path / "m.keras")
    assert_close(joined(keras.saving.load_model(tmp_path / "m.keras")(x)), joined(model(x)), 1e-4)


def test_bert_drops_what_the_stock_model_drops(native):
    def output(prepare):
        keras.utils.set_random_seed(0)
        model = prepare(models.BertBackbone(**TEXT, num_heads=2, dropout=0.3))
        return joined(model(inputs_for(model), training=True))

    assert_close(output(lambda model: kf.accelerate(model, native)), output(lambda model: model))


def test_generation_with_a_cache_gives_the_stock_tokens(native, ran):
    model = models.GPT2CausalLM(scramble(BACKBONES["GPT-2"]()))
    ids = np.pad(np.array([[1, 5, 3], [2, 7, 0]], "int32"), [(0, 0), (0, 9)])

    def tokens():
        model.compile(sampler="greedy", jit_compile=False)
        prompt = {"token_ids": ids, "padding_mask": ids > 0}
        return model.generate(prompt, stop_token_ids=None)["token_ids"]

    expected = tokens()
    kf.accelerate(model, native)
    assert_same([tokens()], [expected])
    assert ("native", "attention") in ran


def test_its_gelu_is_the_approximate_one():
    function = importlib.import_module("keras_hub.src.utils.keras_utils").gelu_approximate
    z = normal(100, std=3)
    assert_close(activations.apply(activations.as_kernel(function), z, True), function(z), 1e-6)


@pytest.mark.parametrize("rewrite", [kf.fold, kf.fuse])
def test_a_rewritten_backbone_is_saved(rewrite, tmp_path):
    model = BACKBONES["ResNet"]()
    x = inputs_for(model)
    model(x, training=True)
    rewrite(model).save(tmp_path / "m.keras")
    assert_close(keras.saving.load_model(tmp_path / "m.keras")(x), model(x), 1e-4)


@pytest.mark.parametrize("path", declared._KERAS_HUB)
def test_each_declaration_is_true(path):
    module, _, name = f"keras_hub.src.{path}".rpartition(".")
    try:
        kind = getattr(importlib.import_module(module), name)
    except ModuleNotFoundError:
        pytest.skip("this release of keras_hub does not have it")
    layer = kind(8) if name == "Gemma3nRMSNorm" or ".layers.modeling" in module else kind()
    layer(normal((2, 3, 8)))
    assert declared.mismatch(layer, declared.declaration_of(layer)) is None
