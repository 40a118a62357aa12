"""Every example in the manual runs, and so does every notebook."""

import json
import re
import sys
import types
import unittest.mock

import numpy as np
import pytest

import keras_fusednorm as kf
from keras_fusednorm.cli import demo
from tests.frameworks import BACKEND
from tests.helpers import DATA, ROOT, array, assert_close, assert_same, scramble
from tests.models import engines_of, rows_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DOWNLOADS = "pretrained"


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


@pytest.mark.skipif(BACKEND != "tensorflow", reason="only TensorFlow restores its checkpoints")
@pytest.mark.parametrize("source", ["README", "residual", "mobile"])
def test_what_the_readme_and_the_demo_teach_restores_both_ways(source, tmp_path, monkeypatch):
    checkpoint = pytest.importorskip("tensorflow").train.Checkpoint
    monkeypatch.chdir(tmp_path)
    if source == "README":
        names = run(PAGES[0], examples(PAGES[0]))
        ours, stock = names["fused"], names["stock"]
    else:
        ours, stock = (demo.network(source, (8, 8), 3) for _ in range(2))
        kf.accelerate(ours)
    assert "relu" in rows_of(ours)[0].fused.lower()
    for seed, (old, new) in enumerate([(ours, stock), (stock, ours)]):
        checkpoint(model=new).restore(
            checkpoint(model=scramble(old, seed)).save("c")
        ).assert_consumed()
        assert_same(new.get_weights(), old.get_weights())


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.stem)
def test_a_notebook_with_our_layers_restores_them_both_ways(path):
    """`test_notebook` runs those lines."""
    code = "".join(
        line for cell in json.loads(path.read_text())["cells"] for line in cell["source"]
    )
    assert not re.search(r"kf\.Fused\w+\([^)]*activation=", code)
    assert ("assert_consumed()" in code) == bool(re.search(r"kf\.(Fused|Packed)", code))


class Unused(types.ModuleType):
    """timm imports torchvision for its transforms, and PyPI's needs a CUDA build of PyTorch."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return (
            unittest.mock.Mock
            if name[0].isupper() and name != "InterpolationMode"
            else unittest.mock.Mock()
        )


@pytest.fixture(scope="module")
def pretrained():
    """What the examples that download a model have made."""
    page = ROOT / "docs" / "pytorch.md"
    pytest.importorskip("transformers").BertModel  # noqa: B018
    with pytest.MonkeyPatch.context() as patch:
        for name in ("", ".transforms", ".transforms.functional", ".datasets", ".ops", ".ops.misc"):
            patch.setitem(sys.modules, f"torchvision{name}", Unused(name))
        sys.modules["torchvision"].transforms = sys.modules["torchvision.transforms"]
        pytest.importorskip("timm")
    try:
        return run(page, examples(page))
    except OSError:
        pytest.skip("offline")


@pytest.mark.slow
@pytest.mark.portable
def test_timms_classifier_gives_its_features_and_fine_tunes_under_a_new_head(pretrained):
    model, x = pretrained["classifier"], array((4, 64, 64, 3))
    assert_close(pretrained["resnet"](x), np.load(DATA / "timm_resnet18.npy"), 1e-4)
    losses = model.fit(x, np.arange(4), epochs=4, verbose=0).history["loss"]
    assert losses[-1] < losses[0] and "stock" not in engines_of(model)
    state = kf.to_state_dict(model, {"": "resnet", "fc": "head"})
    tensors = {key: pretrained["torch"].from_numpy(value) for key, value in state.items()}
    pretrained["timm"].create_model("resnet18", num_classes=5).load_state_dict(tensors, strict=True)


@pytest.mark.slow
@pytest.mark.portable
def test_bert_gives_the_outputs_of_transformers_and_goes_back(pretrained):
    transformers, torch = pytest.importorskip("transformers"), pretrained["torch"]
    net = transformers.BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    ids = np.int32([[101, 7592, 2088, 999, 102], [101, 2748, 102, 0, 0]])
    mask, bert = np.int32(ids > 0), pretrained["bert"]
    with torch.no_grad():
        expected = net(torch.tensor(ids), torch.tensor(mask))
    inputs = [ids, np.tile(np.arange(5, dtype="int32"), (2, 1)), np.zeros_like(ids), mask]
    expected = [expected.last_hidden_state.numpy(), expected.pooler_output.numpy()]
    assert_close(bert(inputs), expected, 1e-4)
    assert_close(kf.accelerate(bert).predict_on_batch(inputs), expected, 1e-4)
    state = kf.to_state_dict(bert, pretrained["rename"])
    assert state.keys() == net.state_dict().keys()
    assert_same(
        [state[key] for key in net.state_dict()], [v.numpy() for v in net.state_dict().values()]
    )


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
