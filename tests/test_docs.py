"""Every example in the manual runs, and so does every notebook."""

import re

import keras
import numpy as np
import pytest
import safetensors.numpy

import keras_fusednorm as kf
from tests.frameworks import BACKEND
from tests.helpers import DATA, ROOT, array, assert_close

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DOWNLOADS = "hf_hub_download"


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run(page, codes):
    namespace = {"__name__": "example"}
    for code in codes:
        if "import tensorflow" in code and BACKEND != "tensorflow":
            pytest.skip("the rest of the page is about TensorFlow")
        if "import torch" in code:
            pytest.importorskip("torch")
        exec(compile(code, page.name, "exec"), namespace)
    return namespace


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples(page, tmp_path, monkeypatch):
    """A page's examples run in order, in one namespace, and hold their own assertions."""
    (tmp_path / "tests").symlink_to(DATA.parent)
    monkeypatch.chdir(tmp_path)
    if BACKEND == "tensorflow":
        # Two strategies in one process would number their all-reduces alike, and collide.
        strategy = pytest.importorskip("tensorflow").distribute.MirroredStrategy
        monkeypatch.setattr(strategy, "_collective_key_base", 1000)
    assert run(page, [code for code in examples(page) if DOWNLOADS not in code])["kf"] is kf


def resnet50_in_pytorch(state, x):
    torch = pytest.importorskip("torch")
    w, f = {key: torch.from_numpy(value) for key, value in state.items()}, torch.nn.functional

    def conv_norm(x, conv, norm, stride=1):
        kernel = w[f"{conv}.weight"]
        roles = ("running_mean", "running_var", "weight", "bias")
        x = f.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2)
        return f.batch_norm(x, *(w[f"{norm}.{role}"] for role in roles))

    x = f.max_pool2d(conv_norm(torch.tensor(x).movedim(-1, 1), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for name in sorted({key[:8] for key in w if key.startswith("layer")}):
        stride = 2 if name.endswith(".0") and name != "layer1.0" else 1
        y = conv_norm(x, f"{name}.conv1", f"{name}.bn1").relu()
        y = conv_norm(y, f"{name}.conv2", f"{name}.bn2", stride).relu()
        if name.endswith(".0"):
            x = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        x = (x + conv_norm(y, f"{name}.conv3", f"{name}.bn3")).relu()
    return f.linear(x.mean((2, 3)), w["fc.weight"], w["fc.bias"]).numpy()


@pytest.mark.slow
@pytest.mark.portable
def test_timms_resnet_gives_pytorchs_logits_and_fine_tunes():
    hub, page = pytest.importorskip("huggingface_hub"), ROOT / "docs" / "pytorch.md"
    try:
        weights = hub.hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    except OSError:
        pytest.skip("offline")
    resnet, x = run(page, examples(page))["resnet"], array((4, 64, 64, 3))
    assert_close(resnet(x), resnet50_in_pytorch(safetensors.numpy.load_file(weights), x), 1e-4)
    resnet.compile(keras.optimizers.Adam(1e-4), keras.losses.SparseCategoricalCrossentropy(True))
    losses = resnet.fit(x, np.arange(4), epochs=4, verbose=0).history["loss"]
    assert losses[-1] < losses[0] and "stock" not in {r.engine for r in kf.explain(resnet).rows}


@pytest.mark.skipif(not (ROOT / "scripts").exists(), reason="needs the whole checkout")
def test_the_readmes_links():
    """Those of the manual are checked when its site is built."""
    targets = re.findall(r"\]\((?!http)([^)#]+)", PAGES[0].read_text())
    assert [target for target in targets if not (ROOT / target).exists()] == []


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "tensorflow", reason="some are about TensorFlow")
@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.stem)
def test_notebook(path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(path, as_version=4)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    nbclient.execute(notebook, cwd=path.parent, timeout=600)
