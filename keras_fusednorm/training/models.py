"""The methods that `accelerate` puts on a model, to reach its optimizer and its losses."""

import functools
from collections.abc import Callable
from typing import Any

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import backend
from keras_fusednorm.training import losses, optimizers, step


def cover(model: keras.Model, enabled: bool = True) -> None:
    """Covers what the model is compiled with now."""
    optimizers.cover(getattr(model, "optimizer", None), enabled)
    if (compiled := internals.compiled_loss(model)) is not None:
        losses.cover(compiled, enabled)


def methods_for(model: keras.Model) -> dict[str, Callable[[keras.Model], Callable[..., Any]]]:
    """By name, what makes each."""
    makers = {
        name: functools.partial(_covering, name) for name in ("compile", "make_train_function")
    }
    return makers | (
        {"train_step": _train_step} if type(model).train_step is keras.Model.train_step else {}
    )


def _covering(name: str, model: keras.Model) -> Callable[..., Any]:
    @functools.wraps(getattr(model, name))
    def method(*args: Any, **kwargs: Any) -> Any:
        result = getattr(type(model), name)(model, *args, **kwargs)
        cover(model)
        return result

    return method


def _train_step(model: keras.Model) -> Callable[..., Any]:
    @functools.wraps(model.train_step)
    def train_step(*args: Any) -> Any:
        is_alone = (
            getattr(model, "ddp_model", None) is None and keras.distribution.distribution() is None
        )
        has_own_loss = type(model).compute_loss is not keras.Model.compute_loss
        if backend.is_tracing_python() or not is_alone:
            return type(model).train_step(model, *args)
        with step.running(
            step.TrainingStep(optimizers.takes_rows(model.optimizer), not has_own_loss)
        ):
            return type(model).train_step(model, *args)

    return train_step
