"""Clipping and renormalizing gradients per layer, in DL4J's five modes."""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
from keras import ops

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import Tensor, backend
from keras_fusednorm.ops import arguments
from keras_fusednorm.packing.naming import PACKAGE

MODES = (
    "clip_l2_per_layer",
    "clip_l2_per_parameter",
    "clip_elementwise",
    "renormalize_l2_per_layer",
    "renormalize_l2_per_parameter",
)
# What every optimizer has of its own, and the wrapper therefore has to hand on.
_SETTINGS = (
    *("learning_rate", "loss_scale_factor", "weight_decay", "gradient_accumulation_steps"),
    *(
        "clipnorm",
        "clipvalue",
        "global_clipnorm",
        "use_ema",
        "ema_momentum",
        "ema_overwrite_frequency",
    ),
)


@backend.untraced
def normalize_gradients(
    gradients: Sequence[Tensor | None],
    variables: Sequence[keras.Variable],
    mode: str = "clip_l2_per_layer",
    threshold: float = 1.0,
) -> list[Tensor | None]:
    """Normalized gradients, for a custom loop. None stays None, and zero stays zero.

    A layer is whatever owns variables directly: a dense layer, or one cell of a recurrent layer.
    A packed layer counts as the layers and the parameters of its twin.

    Args:
        gradients: One for each variable.
        variables: With each layer's side by side, as in `model.trainable_variables`. The values
            that float8 layers pass as gradients are left as they are.
        mode: One of `MODES`. Clipping by L2 scales by `threshold / norm` where the norm exceeds
            the threshold. Renormalizing always scales by `1 / norm`.
        threshold: For the clipping modes.

    Returns:
        The gradients, in the same order.
    """
    return _normalize(gradients, variables, mode, _check(mode, threshold), 1.0)


@keras.saving.register_keras_serializable(PACKAGE)
class GradientNormalization(keras.optimizers.Optimizer):
    """An optimizer that applies `normalize_gradients`, then hands over to another.

    It sees the gradients of the whole batch, after they are summed over any replicas, and of the
    unscaled loss. Every other setting, and all state, is the inner optimizer's.

    Args:
        inner_optimizer: Any Keras optimizer, or its name.
        mode: As for `normalize_gradients`.
        threshold: Likewise.
        name: The wrapper's name.

    Examples:
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        >>> model.compile(GradientNormalization("adam", "clip_l2_per_layer", threshold=0.5), "mse")
    """

    def __init__(
        self,
        inner_optimizer: keras.optimizers.Optimizer | str,
        mode: str = "clip_l2_per_layer",
        threshold: float = 1.0,
        name: str | None = None,
    ) -> None:
        inner = keras.optimizers.get(inner_optimizer)
        if isinstance(inner, keras.optimizers.LossScaleOptimizer):
            raise ValueError(
                "Loss scaling goes outermost: write "
                "`LossScaleOptimizer(GradientNormalization(optimizer, ...))`."
            )
        super().__init__(learning_rate=0.0, name=name)
        self.mode, self.threshold, self.inner_optimizer = mode, _check(mode, threshold), inner

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if not self.inner_optimizer.built:
            self.inner_optimizer.build(variables)
        super().build(variables)

    def apply(
        self, grads: Sequence[Tensor | None], trainable_variables: Sequence[Any] | None = None
    ) -> None:
        if len(grads) == 0:
            return
        if not self.built:
            if trainable_variables is None:
                raise ValueError("Pass the variables, or call `optimizer.build(variables)` first.")
            self.build(list(trainable_variables))
        variables = list(trainable_variables or internals.trained_variables(self))
        real = [i for i, pair in enumerate(zip(grads, variables)) if _is_gradient(*pair)]
        grads, summed = list(grads), backend.optimizer_sums_replicas()
        if summed:
            totals = backend.sum_over_replicas([arguments.as_tensor(grads[i]) for i in real])
            for i, total in zip(real, totals):
                grads[i] = total
        grads = _normalize(grads, variables, self.mode, self.threshold, self.loss_scale_factor or 1)
        for i in real if summed else ():  # The inner optimizer will sum them again.
            grads[i] = ops.divide(grads[i], backend.replicas())
        self.inner_optimizer.apply(grads, variables)

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Tensor | None, Any]]) -> Any:
        super().apply_gradients(grads_and_vars)
        return self.inner_optimizer.iterations

    @property
    def variables(self) -> list[keras.Variable]:
        return [*super().variables, *self.inner_optimizer.variables]

    def set_weights(self, weights: Sequence[Any]) -> None:
        if not self.built:
            raise ValueError(
                "The optimizer has no state yet. Call `optimizer.build(variables)` first."
            )
        shapes, given = ([tuple(v.shape) for v in values] for values in (self.variables, weights))
        if given != shapes:
            raise ValueError(f"The optimizer's variables have shapes {shapes}. Received: {given}.")
        for variable, value in zip(self.variables, weights):
            variable.assign(value)

    @property
    def iterations(self) -> Any:
        return self.inner_optimizer.iterations

    def __getattr__(self, name: str) -> Any:
        """Such as `beta_1`, or the moving averages that `SwapEMAWeights` asks for."""
        theirs = not name.startswith("_") or name == internals.MOVING_AVERAGES
        if not theirs or "inner_optimizer" not in vars(self):
            raise AttributeError(name)
        return getattr(self.inner_optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        inner = vars(self).get("inner_optimizer")
        if name in _SETTINGS or (
            name not in vars(self) and name[0] != "_" and name in vars(inner or self)
        ):
            if inner is not None:  # Not yet, while the base class sets its defaults.
                setattr(inner, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def learning_rate(self) -> Any:
        return self.inner_optimizer.learning_rate

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        self.inner_optimizer.finalize_variable_values(var_list)

    def get_config(self) -> dict[str, Any]:
        inner = keras.saving.serialize_keras_object(self.inner_optimizer)
        return {
            "inner_optimizer": inner,
            "mode": self.mode,
            "threshold": self.threshold,
            "name": self.name,
        }

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: Any = None
    ) -> "GradientNormalization":
        inner = keras.saving.deserialize_keras_object(config["inner_optimizer"], custom_objects)
        return cls(**{**config, "inner_optimizer": inner})


def _check(mode: str, threshold: float) -> float:
    if mode not in MODES:
        raise ValueError(f"`mode` must be one of {', '.join(MODES)}. Received: mode={mode!r}.")
    if arguments.check_number("threshold", threshold) <= 0:
        raise ValueError(f"`threshold` must be positive. Received: threshold={threshold}.")
    return float(threshold)


def _normalize(
    gradients: Sequence[Tensor | None],
    variables: Sequence[keras.Variable],
    mode: str,
    threshold: float,
    loss_scale: float,
) -> list[Tensor | None]:
    if len(gradients) != len(variables):
        raise ValueError(f"Received {len(gradients)} gradients for {len(variables)} variables.")
    limit = loss_scale * (1.0 if mode.startswith("renormalize") else threshold)
    dense = [
        arguments.as_tensor(g) if _is_gradient(g, v) else None for g, v in zip(gradients, variables)
    ]
    if mode == "clip_elementwise":
        return [
            given if g is None else ops.clip(g, -limit, limit) for g, given in zip(dense, gradients)
        ]

    # Each variable's gradient, cut into the parameters of its twin if it is a buffer.
    parts: list[dict[str, Tensor]] = []
    groups: dict[Any, list[tuple[int, str]]] = {}
    for index, (gradient, variable, owner) in enumerate(zip(dense, variables, _owners(variables))):
        layout = getattr(variable, "buffer_layout", None)
        parts.append(
            {} if gradient is None else layout.unpack(gradient) if layout else {"": gradient}
        )
        for name in parts[index]:
            key = (owner, posixpath.dirname(name)) if mode.endswith("per_layer") else (index, name)
            groups.setdefault(key, []).append((index, name))

    for members in groups.values():
        norm = _joint_norm([parts[index][name] for index, name in members])
        kept = norm <= (limit if mode.startswith("clip") else 0)
        factor = ops.where(kept, ops.ones_like(norm), limit / norm)
        for index, name in members:
            part = parts[index][name]
            parts[index][name] = ops.cast(ops.cast(part, factor.dtype) * factor, part.dtype)

    return [
        variable.buffer_layout.pack(part, variable.dtype)
        if part and "" not in part
        else part.get("", given)
        for variable, part, given in zip(variables, parts, gradients)
    ]


def _is_gradient(gradient: Tensor | None, variable: keras.Variable) -> bool:
    """A float8 layer passes its next scales in their place."""
    return gradient is not None and not getattr(variable, "overwrite_with_gradient", False)


def _owners(variables: Sequence[keras.Variable]) -> Iterator[int]:
    """A number for each variable's layer. Nested models may repeat a path, but then a name too."""
    owner, current, names = 0, None, set[str]()
    for variable in variables:
        path = posixpath.dirname(getattr(variable, "path", ""))
        if path != current or not path or variable.name in names:
            owner, current, names = owner + 1, path, set()
        names.add(variable.name)
        yield owner


def _joint_norm(gradients: Sequence[Tensor]) -> Tensor:
    """Scaled by the largest element first, since an exploding gradient's square would overflow."""
    dtype = arguments.at_least_float32(max(arguments.dtype_of(g) for g in gradients))
    wide = [arguments.as_tensor(gradient, dtype) for gradient in gradients]
    largest = ops.max(ops.stack([ops.max(ops.abs(g), initial=0) for g in wide]))
    unit = ops.where(largest > 0, largest, ops.ones_like(largest))
    return unit * sum(ops.sum(ops.square(g / unit)) for g in wide) ** 0.5
