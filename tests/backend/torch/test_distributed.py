"""`synchronized=True` in two real processes, against one on the whole batch."""

import concurrent.futures

import numpy as np
import pytest
import torch

import keras_fusednorm as kf
from tests.helpers import ROOT, array, assert_close, python, tensor, wide, with_gradients

# The values, how many of them the first process gets, and the layer's arguments.
CASES = {
    "uneven": (array((4, 2, 3), mean=2), 3, {"activation": "swish"}),
    "channels first": (array((4, 2, 3, 3)), 1, {"axis": 1}),
    "one empty": (np.float32([[1], [3]]), 2, {}),
    "all empty": (np.zeros((0, 1), "float32"), 0, {}),
    "large mean": (np.float32([[4000], [4000.5], [4001], [4001.5]]), 2, {}),
    "masked": (np.float32([[1], [2], [3], [10], [0], [0]]), 3, {}),
}


def step(name, engine, rank=None):
    values, first, options = CASES[name]
    part = slice(None) if rank is None else slice(first, None) if rank else slice(first)
    x, dy = tensor(values[part]), array(values.shape, seed=1)[part]
    layer = kf.FusedBatchNormalization(momentum=0.0, synchronized=True, engine=engine, **options)
    layer.build(values.shape)
    mask = x[:, 0] != 0 if name == "masked" else None
    results = with_gradients(
        lambda x: layer(x, training=True, mask=mask), [x], layer.trainable_weights, dy
    )
    x.requires_grad_()
    (slope,) = torch.autograd.grad(
        (layer(x, training=True, mask=mask) ** 3).sum(), x, create_graph=True
    )
    return [
        *map(
            wide,
            (*results, *layer.non_trainable_weights, *torch.autograd.grad((slope**2).sum(), x)),
        )
    ]


def work(folder, rank):
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/meeting", world_size=2, rank=rank
    )
    results = [
        t for name in CASES for engine in ("native", "reference") for t in step(name, engine, rank)
    ]
    np.savez(f"{folder}/{rank}.npz", *results)
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_processes(native, tmp_path):
    program = f"import sys; from {__name__} import work; work(sys.argv[1], int(sys.argv[2]))"
    environment = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rank: python(program, tmp_path, rank, **environment), range(2)))
    parts = zip(*(np.load(tmp_path / f"{rank}.npz").values() for rank in range(2)))
    for name in np.repeat(list(CASES), 2):
        y, dx, dgamma, dbeta, mean, variance, second = (next(parts) for _ in range(7))
        assert np.array_equal(*mean) and np.array_equal(*variance)
        whole = [
            *map(np.concatenate, (y, dx)),
            sum(dgamma),
            sum(dbeta),
            mean[0],
            variance[0],
            np.concatenate(second),
        ]
        assert_close(whole, step(name, "reference"), 1e-4)
        assert name != "large mean" or variance[0] == 0.3125
