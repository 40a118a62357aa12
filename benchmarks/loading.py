"""Shows how a load's time and memory grow with the file: ResNet50, and ten of them in a row.

python benchmarks/loading.py
"""

import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import keras
import safetensors.numpy

import keras_fusednorm as kf

SAVERS: dict[str, Callable[[keras.Model, Path], None]] = {
    "m.keras": lambda model, path: model.save(path),
    "m.weights.h5": lambda model, path: model.save_weights(path),
    "m.h5": lambda model, path: model.save(path),
    "m.safetensors": lambda model, path: safetensors.numpy.save_file(kf.to_state_dict(model), path),
}


def resnets(count: int) -> keras.Model:
    x = images = keras.Input((32, 32, 3))
    for index in range(count):
        base = keras.applications.ResNet50(False, None, input_shape=(32, 32, 3), name=f"r{index}")
        x = keras.layers.Conv2DTranspose(3, 32, name=f"image{index}")(
            keras.layers.Conv2D(2, 1, name=f"narrow{index}")(base(x))
        )
    return keras.Model(images, x)


def cost(model: keras.Model, name: str) -> tuple[float, float]:
    """Seconds, and the MiB that Python and NumPy hold at the peak."""
    with tempfile.TemporaryDirectory() as folder:
        SAVERS[name](model, path := Path(folder) / name)
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            kf.load_weights(model, path)
            seconds.append(time.perf_counter() - start)
        tracemalloc.start()
        kf.load_weights(model, path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return min(seconds), peak / 2**20


if __name__ == "__main__":
    one, ten = resnets(1), resnets(10)
    print("| File | ResNet50 | Ten of them | Time | Memory |\n| --- | --- | --- | --- | --- |")
    for name in SAVERS:
        small, large = cost(one, name), cost(ten, name)
        cells = [f"{seconds:.1f} s, {peak:.0f} MiB" for seconds, peak in (small, large)]
        cells += [f"{after / before:.1f}x" for before, after in zip(small, large)]
        print(f"| `{name[1:]}` | {' | '.join(cells)} |")
