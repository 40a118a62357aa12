"""Hands a case to its contender. A process imports only the framework that it times."""

import importlib

from keras_fusednorm.cli.bench.cases import Case
from keras_fusednorm.cli.bench.gradients import Step


def step(contender: str, backend: str, threads: int, case: Case) -> Step:
    if contender == "pytorch":
        return importlib.import_module(f"{__package__}.in_pytorch").step(case)
    if contender == "onnxruntime":
        return importlib.import_module(f"{__package__}.in_onnxruntime").step(case, threads)
    name = "in_keras_hub" if case.kind in ("generate", "lora") else "in_keras"
    return importlib.import_module(f"{__package__}.{name}").step(contender, backend, case)
