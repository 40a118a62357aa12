"""The benchmark's suites, which the command finds in a checkout."""

import json

import keras
import numpy as np
import pytest

from benchmarks.suites import PYTORCH, SUITES, in_keras
from tests.helpers import ROOT

pytestmark = pytest.mark.portable
COMPARED = {
    case.options["name"]: case
    for suite in SUITES.values()
    for case in suite.cases
    if case.kind == "model" and PYTORCH in suite.peers
}


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPARED)
def test_the_pytorch_models_have_their_namesakes_weights(name):
    pytest.importorskip("torch")
    from benchmarks.suites.pytorch_models import MODELS

    ours = in_keras.whole_model(keras, "stock", COMPARED[name])
    counts = [weight.numel() for weight in MODELS[name]().parameters()]
    assert sum(counts) == sum(np.prod(weight.shape) for weight in ours.trainable_weights)


@pytest.mark.slow
def test_a_suite_runs_in_the_checkout(cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    out = cli("bench", "--suite", "tabular", "--peers", "stock", "--rounds", 1, "--json")
    assert list(json.loads(out)["suites"]["tabular"]["speedup"]) == ["stock"]


def test_what_is_not_there_is_named(cli, monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    assert "everyday" in cli("bench", "--suite", "daily", status=1)
    assert "pytorch" in cli("bench", "--peers", "caffe", status=1)
    monkeypatch.chdir(tmp_path)
    assert "top of its checkout" in cli("bench", "--suite", "everyday", status=1)
