"""Several replicas, on logical CPUs and in real processes."""

import json
import os
import socket
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_fusednorm as kf
from tests.backend.tensorflow import worker
from tests.frameworks import ops_in
from tests.helpers import (
    ROOT,
    assert_close,
    assert_same,
    canonical,
    normal,
    scramble,
    with_gradients,
)


@pytest.fixture(scope="module")
def strategy():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def spread(strategy, parts):
    return strategy.experimental_distribute_values_from_function(
        lambda context: tf.nest.map_structure(tf.identity, parts[context.replica_id_in_sync_group])
    )


def on_replicas(strategy, run, parts, masks=None, **options):
    """[y, dx, dgamma, dbeta, moving mean, moving variance] over the whole batch."""
    with strategy.scope():
        layer = kf.FusedBatchNormalization(momentum=0.0, synchronized=True, **options)
        layer.build(parts[0].shape)
    dys = tf.split(normal(tf.concat(parts, 0).shape, seed=99), [len(part) for part in parts])

    def step(arguments):
        x, dy, *mask = arguments
        call = lambda x: layer(x, training=True, mask=(mask or [None])[0])  # noqa: E731
        return with_gradients(call, [x], layer.trainable_weights, dy)

    values = spread(strategy, list(zip(parts, dys, *([masks] if masks else []))))
    y, dx, dgamma, dbeta = map(
        strategy.experimental_local_results, run(lambda: strategy.run(step, (values,)))
    )
    for variable in layer.weights:
        first, second = strategy.experimental_local_results(variable.value)
        assert_same([first], [second])
    return [tf.concat(y, 0), tf.concat(dx, 0), sum(dgamma), sum(dbeta), *layer.get_weights()[2:]]


def on_one_device(x, mask=None, **options):
    layer = kf.FusedBatchNormalization(momentum=0.0, engine="reference", **options)
    layer.build(x.shape)
    results = with_gradients(
        lambda x: layer(x, training=True, mask=mask), [x], layer.trainable_weights
    )
    return [*results, *layer.get_weights()[2:]]


@pytest.mark.parametrize("sizes", [(4, 4), (3, 1), (2, 0), (0, 0)], ids=str)
@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.matrix
def test_replicas_equal_one_device(strategy, run, bn_engine, sizes, axis):
    x, options = normal((sum(sizes), 2, 3, 3), mean=2), {"axis": axis, "activation": "swish"}
    actual = on_replicas(strategy, run, tf.split(x, sizes), engine=bn_engine, **options)
    assert_close(actual, on_one_device(x, **options))


@pytest.mark.parametrize(
    ("first", "second", "mask", "stats"),
    [
        ([1, 2, 3], [10], None, [4, 12.5]),
        ([1, 3], [], None, [2, 1]),
        ([], [], None, [0, 1]),
        ([4000, 4000.5], [4001, 4001.5], None, [4000.75, 0.3125]),
        ([1e15] * 3, [1e15] * 4, None, [np.float32(1e15), 0]),
        ([1, 2, 3], [10, 0, 0], [[1, 1, 1], [1, 0, 0]], [4, 12.5]),
    ],
)
@pytest.mark.matrix
def test_known_statistics(strategy, engine, first, second, mask, stats):
    parts = [tf.reshape(tf.constant(values, "float32"), (-1, 1)) for values in (first, second)]
    masks = mask and [tf.constant(np.array(row, bool)) for row in mask]
    actual = on_replicas(strategy, lambda f: tf.function(f)(), parts, masks, engine=engine)
    assert np.ravel(actual[-2:]).tolist() == stats
    assert_close(actual, on_one_device(tf.concat(parts, 0), masks and tf.concat(masks, 0)))


def test_one_all_reduce_each_way_around_the_fused_kernels(strategy, native, monkeypatch):
    calls, all_reduce = [], tf.distribute.ReplicaContext.all_reduce
    monkeypatch.setattr(
        tf.distribute.ReplicaContext, "all_reduce", lambda *a: calls.append(1) or all_reduce(*a)
    )
    graphs = []

    def traced(function):
        concrete = tf.function(function).get_concrete_function()
        graphs.append(concrete.graph)
        return concrete()

    on_replicas(strategy, traced, tf.split(normal((4, 3)), 2))
    assert len(calls) == 2 * strategy.num_replicas_in_sync
    assert {"FusednormNormForward", "FusednormNormBackward"} <= ops_in(graphs[0])


def test_second_derivatives_cross_replicas(strategy):
    x = normal((5, 2))

    def penalty(layer, x):
        def slope(x):
            return with_gradients(lambda x: layer(x, training=True) ** 3, [x], dy=tf.ones_like(x))[
                1
            ]

        return with_gradients(lambda x: slope(x) ** 2, [x], dy=tf.ones_like(x))[1]

    with strategy.scope():
        layer = kf.FusedBatchNormalization(synchronized=True)
        layer.build(x.shape)
    parts = tf.function(lambda xs: strategy.run(lambda x: penalty(layer, x), (xs,)))(
        spread(strategy, tf.split(x, [3, 2]))
    )
    assert_close(
        tf.concat(strategy.experimental_local_results(parts), 0),
        penalty(layers.BatchNormalization(), x),
        1e-4,
    )


@pytest.mark.parametrize("clip", [False, True])
def test_fit_and_checkpoints(strategy, clip, tmp_path):
    def compiled(model):
        optimizer = keras.optimizers.SGD(0.1, momentum=0.5)
        model.compile(
            kf.GradientNormalization(optimizer, threshold=0.05) if clip else optimizer, "mse"
        )
        return model

    x, y = normal((16, 5, 3)).numpy(), normal((16, 4)).numpy()
    single = compiled(scramble(worker.network(packed=False)))
    single.save_weights(tmp_path / "start.weights.h5")
    with strategy.scope():
        mirrored = compiled(worker.network(packed=True))
    kf.load_weights(mirrored, tmp_path / "start.weights.h5")
    for model in (single, mirrored):
        model.fit(x, y, batch_size=8, epochs=2, shuffle=False, verbose=0)
    assert_close(canonical(mirrored), canonical(single))

    path = tf.train.Checkpoint(model=mirrored).save(f"{tmp_path}/c")
    with strategy.scope():
        resumed = compiled(worker.network(packed=True))
        resumed.optimizer.build(resumed.trainable_weights)
        tf.train.Checkpoint(model=resumed).restore(path).assert_consumed()
    for model in (mirrored, resumed):
        model.fit(x, y, batch_size=8, shuffle=False, verbose=0)
    assert_same(canonical(resumed), canonical(mirrored))


def run_workers(folder, *arguments):
    with socket.socket() as first, socket.socket() as second:
        first.bind(("127.0.0.1", 0)), second.bind(("127.0.0.1", 0))
        cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (first, second)]}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.backend.tensorflow.worker", str(folder), *arguments],
            env={
                **os.environ,
                "TF_CONFIG": json.dumps(
                    {"cluster": cluster, "task": {"type": "worker", "index": index}}
                ),
            },
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for index in range(2)
    ]
    try:
        logs = [process.communicate(timeout=240)[0] for process in workers]
    finally:
        for process in workers:
            process.kill()
    return [process.returncode for process in workers], "\n".join(log[-2000:] for log in logs)


@pytest.mark.slow
def test_two_processes_killed_and_resumed(tmp_path):
    codes, log = run_workers(tmp_path / "whole")
    assert codes == [0, 0], log
    codes, log = run_workers(tmp_path / "resumed", "die")
    assert -9 in codes, log
    codes, log = run_workers(tmp_path / "resumed")
    assert codes == [0, 0] and "resuming at 2" in log, log

    whole, other, resumed = (
        list(np.load(tmp_path / name).values())
        for name in ("whole/0.npz", "whole/1.npz", "resumed/0.npz")
    )
    assert_same(other, whole)
    assert_same(resumed, whole)
    assert_close(whole, worker.train_alone())
