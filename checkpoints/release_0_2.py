"""Models that release 0.2.0 saved in ways that later ones do not. Only it can write them.

python checkpoints/release_0_2.py
"""

from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_fusednorm as kf

FOLDER = Path(__file__).parent / "0.2.0"
INPUT = np.random.RandomState(0).normal(size=(2, 5, 4)).astype("float32")


def flattening() -> keras.Model:
    """It went out with Keras's order of rows, and with attention under Keras's names."""
    x = keras.Input(INPUT.shape[1:])
    y = layers.Conv1D(3, 2, name="conv")(layers.MultiHeadAttention(2, 2, name="attn")(x, x))
    return keras.Model(x, layers.Dense(2, name="fc")(layers.Flatten()(y)))


def shortened() -> keras.Model:
    """Each of our layers stands for two stock ones."""
    parts = [kf.FusedBatchNormalization(activation="relu"), kf.PackedLSTM(3, 2), layers.Dense(2)]
    return keras.Sequential([keras.Input(INPUT.shape[1:]), *parts])


def write() -> None:
    import safetensors.numpy
    import tensorflow as tf

    refused_now = {
        "dropout_on_one_layer": kf.PackedLSTM(3, dropout=0.5),
        "backward_stack": kf.PackedGRU(3, 2, go_backwards=True),
        "wrapped_stack": layers.Bidirectional(kf.PackedLSTM(3, 2)),
    }
    models = {name: keras.Sequential([keras.Input((5, 4)), x]) for name, x in refused_now.items()}
    FOLDER.mkdir()
    for name, model in models.items():
        model.save(FOLDER / f"{name}.keras")
    models |= {"flattening": flattening(), "shortened": shortened()}
    safetensors.numpy.save_file(
        kf.to_state_dict(models["flattening"]), FOLDER / "flattening.safetensors"
    )
    tf.train.Checkpoint(model=models["shortened"]).write(str(FOLDER / "shortened"))
    np.savez(FOLDER / "outputs.npz", **{name: model(INPUT) for name, model in models.items()})


if __name__ == "__main__":
    assert kf.__version__ == "0.2.0", "Check out that release first."
    write()
