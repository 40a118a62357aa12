"""`to_state_dict`: a model's weights, named and arranged for PyTorch."""

from collections.abc import Iterator, Mapping, Sequence

import keras
import numpy as np

from keras_fusednorm.weights import pytorch, targets
from keras_fusednorm.weights.contents import grouped, listed
from keras_fusednorm.weights.targets import Target


def to_state_dict(
    model: keras.Layer, names: Mapping[str, str | Sequence[str]] | None = None
) -> dict[str, np.ndarray]:
    """A model's weights as a `torch.nn` module of the same names holds them.

    A layer `head` gives `head.weight` and `head.bias`, and one inside a model `base` gives
    `base.head.weight`. A layer that was given no name goes by the attribute that holds it, if any.

    Args:
        model: A built model of stock, fused or packed layers, or a single layer.
        names: PyTorch's names of modules, each with the name of its layer, as `load_weights` takes
            them. A list of recurrent layers becomes one module of several layers.

    Returns:
        NumPy arrays by key, ready for `safetensors.numpy.save_file`, or for `load_state_dict`
        after `torch.from_numpy`.

    Raises:
        NotImplementedError: If a layer has no counterpart in `torch.nn`.
    """
    parts = list(pytorch.as_modules(targets.built_targets(model)))
    names, automatic = dict(names or {}), targets.automatic_names(model)
    find, renamed = targets.finder(parts), dict[Target, tuple[str, int, int]]()
    for module, wanted in names.items():
        for level, layers in enumerate(find(wanted)):
            for target, depth in layers:
                if depth >= renamed.get(target, ("", 0, 0))[1]:  # The innermost name counts.
                    renamed[target] = module, depth, level

    def key_of(target: Target) -> str:
        if not isinstance(model, keras.Model) and target.layer is model and target not in renamed:
            return ".".join(target.names[1:])
        module, depth, _ = renamed.get(target, ("", 0, 0))
        return ".".join(filter(None, (module, *target.spelled(automatic)[depth:])))

    state: dict[str, np.ndarray] = {}
    for key, group in grouped(parts, key_of).items():
        if all(target.recurrent for target in group):
            tensors = _recurrent(sorted(group, key=lambda t: renamed.get(t, ("", 0, 0))[2]))
        elif len(group) == 1:
            tensors = _tensors(group[0])
        else:
            raise ValueError(
                f"{listed(repr(t.label) for t in group)} would all be {key!r}. Rename them."
            )
        state |= {f"{key}.{name}".lstrip("."): np.array(v, order="C") for name, v in tensors}
    return state


def _tensors(target: Target) -> Iterator[tuple[str, np.ndarray]]:
    layer, forms = target.layer, pytorch.forms(target)
    stock = type(layer).__module__.startswith("keras.")
    if layer.quantization_mode or getattr(layer, "lora_enabled", False):
        raise _no_counterpart(target, "is quantized, or has LoRA")
    tensors = {f.name: f.to_pytorch(target.weights[role].value()) for role, f in forms.items()}
    if len(tensors) < len(forms) or (
        stock and tensors.keys() - {"weight", "bias", "running_mean", "running_var"}
    ):
        raise _no_counterpart(target, f"is a {type(layer).__name__}")
    # PyTorch's norms have no bias without a weight, and only its layer norm has the reverse.
    if "beta" in forms and "gamma" not in forms:
        yield "weight", np.ones_like(tensors["bias"])
    yield from tensors.items()
    if (
        "gamma" in forms
        and "beta" not in forms
        and ("moving_mean" in forms or hasattr(layer, "groups"))
    ):
        yield "bias", np.zeros_like(tensors["weight"])
    if "moving_mean" in forms:
        yield "num_batches_tracked", np.zeros((), "int64")


def _recurrent(cells: list[Target]) -> Iterator[tuple[str, np.ndarray]]:
    level = -1
    for cell in cells:
        values = {role: weight.value() for role, weight in cell.weights.items()}
        if values.keys() - {"kernel", "recurrent_kernel", "bias"} or values["kernel"].ndim != 2:
            raise _no_counterpart(cell, f"is a {type(cell.layer).__name__}")
        units, width = values["recurrent_kernel"].shape
        if width == 3 * units:
            if not getattr(cell.layer, "reset_after", True):
                raise _no_counterpart(cell, "has reset_after=False")
            values = {role: pytorch.swap_gru_gates(value) for role, value in values.items()}
        level += not cell.backward
        suffix = f"_l{level}" + "_reverse" * cell.backward
        yield f"weight_ih{suffix}", values["kernel"].T
        yield f"weight_hh{suffix}", values["recurrent_kernel"].T
        if (bias := values.get("bias")) is not None:
            outer, inner = bias if bias.ndim == 2 else (bias, np.zeros_like(bias))
            yield from ((f"bias_ih{suffix}", outer), (f"bias_hh{suffix}", inner))


def _no_counterpart(target: Target, why: str) -> NotImplementedError:
    return NotImplementedError(
        f"{target.label!r} {why}, for which `torch.nn` has no counterpart. Pass only the other "
        "layers, one at a time or as a model."
    )
