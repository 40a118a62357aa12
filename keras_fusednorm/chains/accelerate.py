"""`accelerate`: a model keeps its stock layers, and the ops compute them."""

import warnings
from typing import TypeVar

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm import engines
from keras_fusednorm.chains import hooks, marks
from keras_fusednorm.errors import SlowEngineWarning
from keras_fusednorm.walking import check_model, walk

Model = TypeVar("Model", bound=keras.Layer)


def accelerate(
    model: Model, engine: str = "auto", enabled: bool = True, winograd: bool = True
) -> Model:
    """Makes a model faster in place, and changes nothing else about it.

    Its layers, weights, config and compile state stay stock. Its norms, convolutions, pooling and
    recurrent layers are computed by this package's kernels, each together with the layers around it
    where that is exact, inside custom layers too. `explain` tells what runs where. Nothing of this
    is saved, so call it again on a model that you load.

    Args:
        model: A Keras model, or a layer. It need not be built.
        engine: "auto", or the name of an engine.
        enabled: False undoes it.
        winograd: False computes every convolution directly, which is slower and rounds less.

    Returns:
        The same model.
    """
    check_model(model)
    engines.check_name(engine)
    if enabled and (why := hooks.why_none()):
        warnings.warn(f"The model runs as stock. {why}.", SlowEngineWarning, stacklevel=2)
    elif enabled:
        engines.select(engine, engines.Request("batch_norm", "float32"))  # Raises if it is missing.
        owner = marks.own(model, {})
        owner.own_choices = marks.Choices(engine, bool(winograd))
        hooks.install(model, {owner.token: owner.own_choices})
    elif former := marks.mark_of(model):
        former.own_choices = None
        hooks.uninstall(model, former.token)
    for _, layer in walk(model):
        if isinstance(layer, keras.Model):
            internals.forget_traces(layer)
    return model
