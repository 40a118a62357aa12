"""Runs a PyTorch module on a Keras example, and notes what each of its parts takes and gives."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_fusednorm.errors import CheckpointError

_Axes = tuple[int, ...]


class Step(NamedTuple):
    """One call of a part."""

    inputs: list[np.ndarray]
    outputs: list[np.ndarray]


@dataclasses.dataclass
class Run:
    layout: str  # How the example was arranged for it.
    outputs: list[tuple[str, np.ndarray]]  # Each with its key, if it has one.
    steps: dict[str, list[Step]]  # By the part's name, in the order in which they first began.

    @functools.cached_property
    def values(self) -> list[np.ndarray]:
        """Every tensor that was seen, once."""
        steps = (step for steps in self.steps.values() for step in steps)
        seen = [x for step in steps for x in (*step.inputs, *step.outputs)]
        return list({id(x): x for x in (*seen, *(x for _, x in self.outputs))}.values())

    def part_for(self, name: str) -> str:
        """The innermost part that ran and holds this one. Attention calls none of its own."""
        while name and name not in self.steps:
            name = name.rpartition(".")[0]
        return name

    def place_of(self, name: str) -> int:
        """In the order of the run. A part that was passed over, while others ran, comes last."""
        part, names = self.part_for(name), list(self.steps)
        inner = (
            other for other in names if other.startswith(f"{part}.".lstrip(".")) and other != part
        )
        was_passed_over = part not in self.steps or (part != name and any(inner))
        return len(names) if was_passed_over else names.index(part)


def _channels_first(x: np.ndarray, least_rank: int) -> _Axes:
    rank = x.ndim
    return (0, rank - 1, *range(1, rank - 1)) if rank >= least_rank else tuple(range(rank))


def _time_first(x: np.ndarray) -> _Axes:
    is_sequence = x.ndim == 3 or (x.ndim == 2 and x.dtype.kind in "iu")
    return (1, 0, *range(2, x.ndim)) if is_sequence else tuple(range(x.ndim))


_LAYOUTS: dict[str, Callable[[np.ndarray], _Axes]] = {
    "as it is": lambda x: tuple(range(x.ndim)),
    "with images' channels first": functools.partial(_channels_first, least_rank=4),
    "with channels first": functools.partial(_channels_first, least_rank=3),
    "with time first": _time_first,
}


def is_module(source: Any) -> bool:
    """On PyTorch's back end a Keras layer is a module too, but it has no PyTorch names."""
    return hasattr(source, "named_modules") and not isinstance(source, keras.Layer)


def runs(module: Any, example: Any, input_names: list[str]) -> list[Run]:
    """One for each arrangement of the example's axes that the module takes."""
    arrays, found, tried = keras.tree.flatten(example), [], set()
    failures: dict[str, Exception] = {}
    for layout, axes_of in _LAYOUTS.items():
        if (axes := tuple(map(axes_of, arrays))) in tried:
            continue
        tried.add(axes)
        arranged = keras.tree.pack_sequence_as(example, list(map(np.transpose, arrays, axes)))
        for call in _calls(module, arranged, input_names):
            try:
                found.append(_run(module, call, layout))
                break
            except Exception as error:
                failures.setdefault(layout, error)
    if not found:
        lines = [f"- {layout}: {str(e).strip().splitlines()[0]}" for layout, e in failures.items()]
        raise CheckpointError(
            "\n".join(["The module does not run on `example`:", *lines, _HOW_TO_CALL])
        ) from next(iter(failures.values()))
    return found


_HOW_TO_CALL = (
    "Give the example as the Keras model takes it. Several inputs go to `forward` in their order, "
    "or by name if the model's inputs are named after its arguments."
)


def _calls(module: Any, example: Any, input_names: list[str]) -> Iterator[Callable[[], Any]]:
    """The ways to hand it over. Each makes its own tensors, since a module may overwrite them."""

    def tensors() -> Any:
        return keras.tree.map_structure(functools.partial(_tensor, module), example)

    def listed() -> list[Any]:
        if isinstance(example, Mapping):
            return [tensors()[name] for name in example]
        return list(tensors()) if isinstance(example, list | tuple) else [tensors()]

    names = list(example) if isinstance(example, Mapping) else input_names
    with contextlib.suppress(ValueError):  # A scripted module has no signature.
        taken = inspect.signature(module.forward).parameters
        if len(names) == len(listed()) and all(name in taken for name in names):
            yield lambda: module(**dict(zip(names, listed())))
            return
    yield lambda: module(*listed())
    if keras.tree.is_nested(example):
        yield lambda: module(tensors())


def _tensor(module: Any, x: np.ndarray) -> Any:
    import torch

    like = next(each for each in module.state_dict().values() if each.is_floating_point())
    if x.dtype.kind == "b":
        return torch.tensor(x.copy(), device=like.device)
    if x.dtype.kind in "iu":
        return torch.tensor(x.astype("int64"), device=like.device)
    return torch.tensor(x.astype("float64", order="C")).to(like)


def _run(module: Any, call: Callable[[], Any], layout: str) -> Run:
    steps: dict[str, list[Step]] = {}
    copies: dict[tuple[int, int], tuple[Any, np.ndarray]] = {}

    def copied(tensor: Any) -> np.ndarray:
        """A later part may change it in place."""
        key = id(tensor), tensor._version
        if key not in copies:
            copies[key] = tensor, np.array(tensor.float().numpy(force=True))
        return copies[key][1]

    def before(name: str, _: Any, args: Any, kwargs: Any) -> None:
        inputs = [copied(x) for _, x in _tensors_in((args, kwargs))]
        steps.setdefault(name, []).append(Step(inputs, []))

    def after(name: str, _: Any, args: Any, result: Any) -> None:
        steps[name][-1].outputs.extend(copied(x) for _, x in _tensors_in(result))

    with _in_inference(module), contextlib.ExitStack() as hooks:
        for name, part in module.named_modules():
            with contextlib.suppress(RuntimeError):  # A scripted part takes no hooks.
                watch = functools.partial(before, name)
                hooks.enter_context(part.register_forward_pre_hook(watch, with_kwargs=True))
                hooks.enter_context(part.register_forward_hook(functools.partial(after, name)))
        return Run(layout, [(key, copied(x)) for key, x in _tensors_in(call())], steps)


@contextlib.contextmanager
def _in_inference(module: Any) -> Iterator[None]:
    """Afterwards the module's modes and buffers, and PyTorch's random state, are as before."""
    import torch

    with torch.no_grad(), torch.random.fork_rng([]), contextlib.ExitStack() as undo:
        for part in module.modules():
            undo.callback(setattr, part, "training", part.training)
        for buffer in module.buffers():
            undo.callback(_restore, buffer, buffer.clone())
        # The fast path calls no parts, and gives zeros for padded tokens.
        attention = torch.backends.mha
        undo.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        module.eval()
        yield


def _restore(buffer: Any, value: Any) -> None:
    if not buffer.equal(value):
        buffer.data = value


def _tensors_in(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Hugging Face's outputs are mappings. Anything that is no container is passed over."""
    if hasattr(value, "is_floating_point"):
        yield key, value
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _tensors_in(item, key or str(name))
    elif dataclasses.is_dataclass(value):
        yield from _tensors_in(vars(value), key)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item, key)
