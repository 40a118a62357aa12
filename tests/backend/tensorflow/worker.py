"""One of several workers: `python -m tests.backend.tensorflow.worker FOLDER [die]`."""

import os
import signal
import sys

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import keras_fusednorm as kf
from tests.helpers import canonical, normal, scramble

STEPS, BATCH, SHARES = 4, 8, (5, 3)


def network(packed):
    if packed:
        stack = [
            kf.FusedBatchNormalization(synchronized=True, activation="swish"),
            layers.Identity(),
            kf.PackedLSTM(2, bidirectional=True),
            kf.PackedBatchNormalization(synchronized=True),
        ]
    else:
        stack = [
            layers.BatchNormalization(),
            layers.Activation("swish"),
            layers.Bidirectional(layers.LSTM(2)),
            layers.BatchNormalization(),
        ]
    return keras.Sequential([keras.Input((5, 3)), *stack])


def batch(step):
    return normal((BATCH, 5, 3), seed=step), normal((BATCH, 4), seed=100 + step)


def update(model, optimizer, x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum((model(x, training=True) - y) ** 2) / BATCH
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)


def train_alone():
    """What the workers should end with: stock layers, on the whole batch."""
    model, optimizer = scramble(network(packed=False)), keras.optimizers.SGD(0.05, momentum=0.9)
    for step in range(STEPS):
        update(model, optimizer, *batch(step))
    return canonical(model)


def main(folder, die=False):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    index = strategy.cluster_resolver.task_id
    start = tf.train.Checkpoint(model=scramble(network(packed=False))).save(
        f"{folder}/start{index}/c"
    )
    with strategy.scope():
        model, optimizer = network(packed=True), keras.optimizers.SGD(0.05, momentum=0.9)
        optimizer.build(model.trainable_weights)
        checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer)
        if latest := tf.train.latest_checkpoint(f"{folder}/worker0"):
            checkpoint.restore(latest).assert_consumed()
        else:
            tf.train.Checkpoint(model=model).restore(start).assert_consumed()
    manager = tf.train.CheckpointManager(checkpoint, f"{folder}/worker{index}", 1)
    train = tf.function(lambda x, y: strategy.run(update, (model, optimizer, x, y)))

    print("resuming at", first := int(optimizer.iterations.numpy()), flush=True)
    for step in range(first, STEPS):
        train(*(tf.split(part, SHARES)[index] for part in batch(step)))
        if die and step == 2:  # A step past the last checkpoint.
            os.kill(os.getpid(), signal.SIGKILL)
        manager.save()
    np.savez(f"{folder}/{index}.npz", *canonical(model))


if __name__ == "__main__":
    main(*sys.argv[1:])
