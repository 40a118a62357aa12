"""The package's layout, and its public face."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import keras_fusednorm as kf
from tests.helpers import python

pytestmark = pytest.mark.portable
SOURCE = Path(kf.__file__).parent
# A part imports only from those after it.
PARTS = [
    "__main__", "cli", "weights", "rewrites", "explaining", "chains", "plans", "walking",
    "training", "cudnn", "testing", "gradient_normalization", "layers", "packing", "ops",
    "engines", "backend", "_keras_internals", "_private", "errors", "files", "printing",
]  # fmt: skip
MODULES = [file for file in SOURCE.rglob("*.py") if file != SOURCE / "__init__.py"]
PUBLIC = {
    f"{module.__name__}.{name}": value
    for module in (kf, kf.ops, kf.cudnn, kf.engines, kf.testing)
    for name in getattr(module, "__all__", [name for name in vars(module) if name[0] != "_"])
    if callable(value := getattr(module, name))
    and (hasattr(module, "__all__") or getattr(value, "__module__", "") == module.__name__)
}


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    upward = []
    for file in MODULES:
        own = PARTS.index(file.relative_to(SOURCE).parts[0].removesuffix(".py"))
        for name in imports(ast.walk(ast.parse(file.read_text()))):
            if name.startswith("keras_fusednorm.") and PARTS.index(name.split(".")[1]) < own:
                upward.append((file.name, name))
    assert upward == []


def test_a_framework_is_imported_only_by_its_back_end_or_a_format():
    found = {
        file.relative_to(SOURCE).as_posix()
        for file in MODULES
        for name in imports(ast.parse(file.read_text()).body)
        if name.split(".")[0] in ("tensorflow", "jax", "torch") or name.startswith("keras.src")
    }
    allowed = r"backend/(tensorflow|jax|torch)|weights/readers/(bundle|object_graph)"
    assert [name for name in found if not re.match(allowed, name)] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_names_every_argument_and_the_result(name):
    value = PUBLIC[name]
    text = inspect.getdoc(value)
    assert text
    if inspect.isclass(value) and not getattr(value.__init__, "__module__", "").startswith(
        kf.__name__
    ):
        return  # It adds no argument to those of an exception, a tuple or a layer.
    signature = inspect.signature(value.__init__ if inspect.isclass(value) else value)
    named = [p for p in signature.parameters.values() if p.name != "self"]
    assert all(p.kind != p.VAR_POSITIONAL for p in named)
    assert [p.name for p in named if not re.search(rf"^    \**{p.name}:", text, re.M)] == []
    if inspect.isfunction(inspect.unwrap(value)) and signature.return_annotation is not None:
        assert re.search("^(Returns|Yields):", text, re.M)


@pytest.mark.slow
def test_importing_the_package_leaves_the_commands_and_their_arguments_alone():
    code = """
        import sys
        sys.argv[0] = "keras-fusednorm"
        import keras_fusednorm as kf
        print("PackedLSTM" in vars(kf), "keras_fusednorm.cli" in sys.modules)
    """
    assert python(code, "--help").stdout == "True False\n"
