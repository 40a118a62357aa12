"""`accelerate`: a model keeps its stock layers, and the ops compute them."""

import warnings
from typing import TypeVar

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm import engines
from keras_fusednorm.backend import backend
from keras_fusednorm.chains import hooks, marks
from keras_fusednorm.errors import SlowEngineWarning
from keras_fusednorm.training import models, optimizers
from keras_fusednorm.walking import check_model, walk

Model = TypeVar("Model", bound=keras.Layer | keras.Optimizer)


def accelerate(
    model: Model, engine: str = "auto", enabled: bool = True, winograd: bool = True
) -> Model:
    """Makes a model faster in place, and changes nothing else about it.

    Its layers, weights, config and compile state stay stock. Its norms, convolutions, attention,
    recurrent layers, loss and optimizer are computed by this package's kernels, each together with
    the layers around it where that is exact, inside custom layers too. `explain` tells what runs
    where. Nothing of this is saved, so call it again on a model that you load.

    Args:
        model: A Keras model, or a layer. It need not be built. Or an optimizer, for a training loop
            of your own.
        engine: "auto", or the name of an engine.
        enabled: False undoes it.
        winograd: False computes every convolution directly, which is slower and rounds less.

    Returns:
        The same object.
    """
    engines.check_name(engine)
    if isinstance(model, keras.Optimizer):
        optimizers.cover(model, enabled and engine in ("auto", "native") and not hooks.why_none())
        return model
    check_model(model)
    if enabled and (why := hooks.why_none()):
        warnings.warn(f"The model runs as stock. {why}.", SlowEngineWarning, stacklevel=2)
    elif enabled:
        engines.select(engine, engines.Request("batch_norm", "float32"))  # Raises if it is missing.
        owner = marks.own(model, {})
        owner.own_choices = marks.Choices(engine, bool(winograd))
        hooks.install(model, {owner.token: owner.own_choices})
        if isinstance(model, keras.Model):
            _cover_steps(model, uses_kernels=engine in ("auto", "native"))
    elif former := marks.mark_of(model):
        former.own_choices = None
        if isinstance(model, keras.Model):
            _cover_steps(model, uses_kernels=False)
        hooks.uninstall(model, former.token)
    for _, layer in walk(model):
        if isinstance(layer, keras.Model):
            internals.forget_traces(layer)
    return model


def _cover_steps(model: keras.Model, uses_kernels: bool) -> None:
    """The optimizer, the loss and serving have kernels of the native engine only."""
    models.cover(model, uses_kernels)
    for name, make in {**models.methods_for(model), **backend.model_methods()}.items():
        marks.put(model, name, make) if uses_kernels else marks.remove(model, name)
