"""`explain`: tells what `accelerate` does with a saved model."""

import argparse

from keras_fusednorm.chains.accelerate import accelerate
from keras_fusednorm.cli import models
from keras_fusednorm.explaining.explain import explain


def run(arguments: argparse.Namespace) -> None:
    model = models.uncompiled(arguments.model, arguments.imports, arguments.accept)
    print(explain(accelerate(model)))
