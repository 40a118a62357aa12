"""Writes the golden checkpoints that are missing. It never rewrites one that exists.

    python checkpoints/generate.py

Every later release must open each of these files whole, so add cases and change none.
"""

import zlib
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np

import keras_fusednorm as kf

V1, V2 = Path(__file__).parent / "v1", Path(__file__).parent / "v2"
INPUT = np.random.RandomState(0).normal(size=(2, 3, 4)).astype("float32")


def _fused_model() -> keras.Layer:
    x = keras.Input((3, 4))
    y = keras.layers.BatchNormalization(name="norm")(keras.layers.Dense(4, name="dense")(x))
    y = keras.layers.LeakyReLU(0.1)(keras.layers.Add()([x, y]))
    return kf.fuse(keras.Model(x, y, name="block"))


def _fused_transformer_block() -> keras.Layer:
    x = keras.Input((3, 4))
    total = keras.layers.Add()([x, keras.layers.Dense(4, name="dense")(x)])
    y = keras.layers.Multiply()([keras.layers.LayerNormalization(name="norm")(total), total])
    return kf.fuse(keras.Model(x, y, name="block"))


CASES: dict[str, Callable[[], keras.Layer]] = {
    "FusedBatchNormalization": lambda: kf.FusedBatchNormalization(activation="relu"),
    "FusedGroupNormalization": lambda: kf.FusedGroupNormalization(
        2, activation="swish", swish_scale=1.5
    ),
    "LocalResponseNormalization": lambda: kf.LocalResponseNormalization(2, alpha=0.5, average=True),
    "PackedBatchNormalization": lambda: kf.PackedBatchNormalization(activation="relu6"),
    "PackedLSTM": lambda: kf.PackedLSTM(2, num_layers=2, bidirectional=True),
    "PackedGRU": lambda: kf.PackedGRU(2, bidirectional=True),
    "PackedSimpleRNN": lambda: kf.PackedSimpleRNN(2, activation="relu"),
    "fuse": _fused_model,
    "FusedLayerNormalization": lambda: kf.FusedLayerNormalization([1, 2], epsilon=1e-2),
    "FusedRMSNormalization": lambda: kf.FusedRMSNormalization(epsilon=1e-2),
    "fuse_pre_add": _fused_transformer_block,
    "PackedLSTM_stock_arguments": lambda: kf.PackedLSTM(
        2, use_bias=False, go_backwards=True, kernel_regularizer="l2"
    ),
}
# Format v2 differs from v1 only where an optimizer trains a packed layer.
V2_CASES = [case for case in CASES if case.startswith("Packed")]


def build(case: str, as_stock: bool = False) -> keras.Model:
    """The case's model, with a built optimizer. `as_stock` takes a packed layer's twin."""
    layer = CASES[case]().stock_twin() if as_stock else CASES[case]()
    head = keras.layers.Dense(1, name="head")
    model = keras.Sequential([keras.Input(INPUT.shape[1:]), layer, head])
    model.compile(kf.GradientNormalization("adam", threshold=0.5), "mse")
    model.optimizer.build(model.trainable_weights)
    return model


def golden_value(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Keyed by name, so that no swap or reordering of weights can go unseen."""
    return (
        np.random.RandomState(zlib.crc32(name.encode())).uniform(0.1, 0.6, shape).astype("float32")
    )


def named_weights(model: keras.Model) -> dict[str, np.ndarray]:
    layer, head = model.layers
    if isinstance(layer, kf.SaveableLayer):
        weights = layer.canonical_weights()
    else:
        weights = {weight.name: weight.numpy() for weight in layer.weights}
    return weights | {f"head/{weight.name}": weight.numpy() for weight in head.weights}


def golden_slots(optimizer: keras.Optimizer) -> list[np.ndarray]:
    """A value for each of its variables. A counter or a rate keeps its own."""
    return [
        golden_value(f"optimizer/{index}", variable.shape) if variable.ndim else variable.numpy()
        for index, variable in enumerate(optimizer.variables)
    ]


def write(case: str, folder: Path) -> None:
    import tensorflow as tf  # The tests read these cases where it is absent.

    model = build(case)
    values = {name: golden_value(name, w.shape) for name, w in named_weights(model).items()}
    *own, kernel, bias = values
    layer, head = model.layers
    head.set_weights([values[kernel], values[bias]])
    if isinstance(layer, kf.SaveableLayer):
        layer.set_canonical_weights({name: values[name] for name in own})
    else:
        layer.set_weights([values[name] for name in own])
    slots = golden_slots(build(case, as_stock=case in V2_CASES).optimizer)
    model.optimizer.load_own_variables({str(index): value for index, value in enumerate(slots)})

    folder.mkdir(parents=True)
    tf.train.Checkpoint(model=model).write(str(folder / "checkpoint"))
    model.save_weights(folder / "model.weights.h5")
    model.save(folder / "model.keras")
    np.save(folder / "output.npy", model(INPUT))


if __name__ == "__main__":
    for name in CASES:
        if not (place := (V2 if name in V2_CASES else V1) / name).exists():
            write(name, place)
            print("wrote", name)
