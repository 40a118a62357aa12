"""Generation and LoRA with keras_hub's GPT-2, small and with random weights."""

import keras
import keras_hub
import numpy as np

import keras_fusednorm as kf
from keras_fusednorm.cli.bench import gradients
from keras_fusednorm.cli.bench.cases import OURS, Case

VOCABULARY, PROMPT = 8000, 8


def step(contender: str, backend: str, case: Case) -> gradients.Step:
    backbone = keras_hub.models.GPT2Backbone(VOCABULARY, 4, 4, 256, 1024)
    if case.kind == "lora":
        backbone.enable_lora(4)
    model = kf.accelerate(keras_hub.models.GPT2CausalLM(backbone), enabled=contender == OURS)
    ids = np.random.default_rng(0).integers(1, VOCABULARY, case.shape, "int32")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.AdamW(1e-4), loss, sampler="greedy")
    if case.kind == "generate":
        is_prompt = np.broadcast_to(np.arange(case.shape[1]) < PROMPT, case.shape).copy()
        prompt = {"token_ids": ids, "padding_mask": is_prompt}
        return lambda: model.generate(prompt, stop_token_ids=None)
    x = {"token_ids": keras.ops.array(ids), "padding_mask": keras.ops.ones(case.shape, "int32")}
    return gradients.training(backend, model, x, keras.ops.array(np.roll(ids, -1, 1)))
