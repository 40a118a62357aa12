"""`to_state_dict`: a model's weights, named and arranged for PyTorch."""

import collections
from collections.abc import Iterator, Mapping, Sequence

import keras
import numpy as np

from keras_fusednorm.weights import doubts, targets
from keras_fusednorm.weights.checks import from_pytorch
from keras_fusednorm.weights.contents import Names, grouped, listed
from keras_fusednorm.weights.matching import Renaming
from keras_fusednorm.weights.pytorch import attention, flattening, forms, modules, spellings
from keras_fusednorm.weights.pytorch.flattening import Orders
from keras_fusednorm.weights.targets import PROJECTIONS, Finder, Target
from keras_fusednorm.weights.wiring import Wiring

_Tensors = dict[str, np.ndarray]
_OF_TORCH_NN = {"weight", "bias", "running_mean", "running_var"}


def to_state_dict(
    model: keras.Layer,
    names: Renaming | None = None,
    *,
    skip: str | Sequence[str] = (),
    flatten: flattening.Flatten = None,
    accept: doubts.Accept = (),
) -> dict[str, np.ndarray]:
    """A model's weights as a `torch.nn` module of the same names holds them.

    A layer `head` gives `head.weight` and `head.bias`, and one inside a model `base` gives
    `base.head.weight`. A layer that was given no name goes by the attribute that holds it, if any.
    A layer that was loaded from PyTorch spells its keys as that file did.

    Args:
        model: A built model of stock, fused or packed layers, or a single layer.
        names: PyTorch's names of modules, each with the name of its layer, as `load_weights` takes
            them. A list of recurrent layers becomes one module of several layers. A function
            must be the one that has loaded this model.
        skip: The names of layers to leave out, such as an application's input scaling.
        flatten: As for `load_weights`.
        accept: The kinds of doubt that you have checked, as for `load_weights`.

    Returns:
        NumPy arrays by key, ready for `safetensors.numpy.save_file`, or for `load_state_dict`
        after `torch.from_numpy`. Weights in bfloat16 are widened to float32.

    Raises:
        CheckpointError: If PyTorch's modules may compute something else with these weights.
        NotImplementedError: If a layer has no counterpart in `torch.nn`.
    """
    accepted, parts = doubts.accepted_kinds(accept), modules.of_model(model)
    wiring = Wiring(model)
    orders = flattening.plan(parts, wiring, flatten)
    skipped = {target for hits in Finder(parts).require(skip, "skip") for target, _ in hits}
    kept = [target for target in parts if target not in skipped]
    namer, state = _Namer(model, parts, names or {}), _Tensors()
    for module, group in grouped(kept, namer.module_of).items():
        for name, value in _module(group, namer, orders).items():
            if (key := f"{module}.{name}".strip(".")) in state:
                raise _clash(group, key)
            state[key] = np.array(
                value, "float32" if value.dtype == "bfloat16" else None, order="C"
            )
    found = [*from_pytorch.doubts(kept, wiring, is_whole=True), *from_pytorch.without_module(kept)]
    doubts.settle([*found, *flattening.doubts(orders, kept)], accepted)
    return state


class _Namer:
    """Says which of PyTorch's modules each layer belongs to."""

    def __init__(self, model: keras.Layer, parts: list[Target], names: Renaming) -> None:
        self._model, self._automatic = model, targets.automatic_names(model)
        self._modules: dict[Target, tuple[str, int]] = {}  # With how many names each replaces.
        self.levels: collections.Counter[Target] = collections.Counter()
        if not isinstance(names, Mapping):
            self._as_loaded(parts)
            return
        finder = Finder(parts)
        for module, wanted in names.items():
            for level, hits in enumerate(finder.require(wanted)):
                for target, depth in hits:
                    if depth >= self._modules.get(target, ("", 0))[1]:  # The innermost name counts.
                        self._modules[target] = module.replace("/", "."), depth
                        self.levels[target] = level

    def _as_loaded(self, parts: list[Target]) -> None:
        for target in parts:
            if spelling := spellings.recall(target):
                depth = len(target.names) - (spelling.style is not None)
                self._modules[target] = ".".join(spelling.module), depth
        if not self._modules:
            raise ValueError(
                "A function cannot be run backwards, so it names only the layers that it has "
                "loaded. Load PyTorch's weights with it first and your own after them, or pass "
                "`names` as a dict."
            )

    def is_in_attention(self, target: Target) -> bool:
        """A projection that was named by itself is a module of its own."""
        return bool(target.projection) and self._modules.get(target, ("", 0))[1] < len(target.names)

    def module_of(self, target: Target) -> str:
        module, depth = self._modules.get(target, ("", 0))
        if target.layer is self._model and not isinstance(self._model, keras.Model):
            depth = max(depth, 1)  # A single layer is the module itself.
        end = len(target.names) - self.is_in_attention(target)
        own: Names = target.spelled(self._automatic)[depth:end]
        if spelling := spellings.recall(target):
            own = spellings.respelled(own, spelling.module)
        return ".".join(filter(None, (module, *own)))


def _module(group: list[Target], namer: _Namer, orders: dict[Target, Orders]) -> _Tensors:
    values = {target: _values(target, orders.get(target, Orders())) for target in group}
    if all(target.recurrent for target in group):
        cells = sorted(group, key=namer.levels.__getitem__)
        return dict(_recurrent({cell: values[cell] for cell in cells}))
    if all(map(namer.is_in_attention, group)):
        return _attention({target: dict(_plain(target, values[target])) for target in group})
    if len(group) > 1:
        raise _clash(group, namer.module_of(group[0]))
    tensors = dict(_plain(group[0], values[group[0]]))
    if (spelling := spellings.recall(group[0])) and spelling.is_parameter:
        return {"": next(iter(tensors.values()))}
    return _as_it_came(group[0], tensors)


def _values(target: Target, orders: Orders) -> _Tensors:
    if target.layer.quantization_mode or getattr(target.layer, "lora_enabled", False):
        raise _no_counterpart(target, "is quantized, or has LoRA")
    return {
        role: orders.to_pytorch(role, weight.value()) for role, weight in target.weights.items()
    }


def _plain(target: Target, values: _Tensors) -> Iterator[tuple[str, np.ndarray]]:
    layer, spelling = target.layer, spellings.recall(target)
    by_role = forms.forms(target)
    tensors = {form.name: form.to_pytorch(values[role]) for role, form in by_role.items()}
    if spelling:
        for role, then in spelling.forms.items():
            # Where the shapes are the same, the graph and `flatten` decide the order of the axes.
            by_role[role] = (
                by_role[role]._replace(name=then.name)
                if then.shape == by_role[role].shape
                else then
            )
        yield from ((form.name, form.to_pytorch(values[role])) for role, form in by_role.items())
    elif len(tensors) < len(by_role) or (forms.is_stock(layer) and tensors.keys() - _OF_TORCH_NN):
        raise _no_counterpart(target, f"is a {type(layer).__name__}")
    else:
        # PyTorch's norms have no bias without a weight, and only its layer norm has the reverse.
        if "beta" in values and "gamma" not in values:
            yield "weight", np.ones_like(tensors["bias"])
        yield from tensors.items()
        if (
            "gamma" in values
            and "beta" not in values
            and ("moving_mean" in values or hasattr(layer, "groups"))
        ):
            yield "bias", np.zeros_like(tensors["weight"])
    if "moving_mean" in values:
        yield "num_batches_tracked", np.zeros((), "int64")


def _as_it_came(target: Target, tensors: _Tensors, key: str = "weight") -> _Tensors:
    spelling = spellings.recall(target)
    return tensors | {key: tensors[key].T} if spelling and spelling.is_transposed else tensors


def _attention(parts: dict[Target, _Tensors]) -> _Tensors:
    by_name = {target.projection: target for target in parts}
    if len(by_name) < len(parts):
        raise _clash(list(parts), "one attention module")
    if len(parts) < len(PROJECTIONS):
        return {
            f"{t.projection}.{name}": v
            for t, tensors in parts.items()
            for name, v in tensors.items()
        }
    ordered = [by_name[name] for name in PROJECTIONS]
    spelling = spellings.recall(ordered[0])
    style = (spelling and spelling.style) or attention.usual_style(
        [parts[t]["weight"].shape for t in ordered]
    )

    pieces = collections.defaultdict(list)
    for target, weight_key, bias_key in zip(ordered, style.weights, style.biases):
        pieces[weight_key].append(parts[target]["weight"])
        if bias_key and "bias" in parts[target]:
            pieces[bias_key].append(parts[target]["bias"])
        elif target.projection != "key" and np.any(parts[target].get("bias", 0)):
            # A bias on the keys adds the same to all of a query's scores, and so changes nothing.
            raise _no_counterpart(target, "has got a bias since it was loaded without one")
    tensors = {key: np.concatenate(values) for key, values in pieces.items()}
    for key, target in dict(zip(style.weights, ordered)).items():
        tensors = _as_it_came(target, tensors, key)
    return tensors


def _recurrent(cells: dict[Target, _Tensors]) -> Iterator[tuple[str, np.ndarray]]:
    level = -1
    for cell, values in cells.items():
        if values.keys() - {"kernel", "recurrent_kernel", "bias"} or values["kernel"].ndim != 2:
            raise _no_counterpart(cell, f"is a {type(cell.layer).__name__}")
        units, width = values["recurrent_kernel"].shape
        if width == 3 * units:
            if not getattr(cell.layer, "reset_after", True):
                raise _no_counterpart(cell, "has reset_after=False")
            values = {role: forms.swap_gru_gates(value) for role, value in values.items()}
        level += not cell.backward
        suffix = f"_l{level}" + "_reverse" * cell.backward
        yield f"weight_ih{suffix}", values["kernel"].T
        yield f"weight_hh{suffix}", values["recurrent_kernel"].T
        if (bias := values.get("bias")) is not None:
            outer, inner = bias if bias.ndim == 2 else (bias, np.zeros_like(bias))
            yield from ((f"bias_ih{suffix}", outer), (f"bias_hh{suffix}", inner))


def _clash(group: list[Target], key: str) -> ValueError:
    return ValueError(f"{listed(repr(t.label) for t in group)} would all be {key!r}. Rename them.")


def _no_counterpart(target: Target, why: str) -> NotImplementedError:
    return NotImplementedError(
        f"{target.label!r} {why}, for which `torch.nn` has no counterpart. Leave it out with "
        f"skip={[target.label]!r}."
    )
