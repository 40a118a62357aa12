"""`explain`: tells what `accelerate` does with a saved model."""

import argparse

from keras_fusednorm.cli import models
from keras_fusednorm.rewrites.accelerate import accelerate
from keras_fusednorm.rewrites.explain import explain


def run(arguments: argparse.Namespace) -> None:
    model = models.uncompiled(arguments.model, arguments.imports, arguments.accept)
    print(explain(accelerate(model)))
