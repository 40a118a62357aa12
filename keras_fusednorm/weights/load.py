"""`load_weights`: any supported file into stock, fused or packed layers, all or nothing."""

import os
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import keras
import numpy as np

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.errors import CheckpointError, OptimizerStateWarning
from keras_fusednorm.ops.arguments import check_number
from keras_fusednorm.weights import doubts, matching, optimizer_state, readers, targets
from keras_fusednorm.weights.checks import from_pytorch, guesses, left_over, settings
from keras_fusednorm.weights.contents import Contents, Stored
from keras_fusednorm.weights.doubts import Doubt
from keras_fusednorm.weights.lookalikes import Chooser
from keras_fusednorm.weights.pairing import Pair
from keras_fusednorm.weights.pytorch import flattening, modules, spellings
from keras_fusednorm.weights.report import LoadReport
from keras_fusednorm.weights.targets import Target, Weight
from keras_fusednorm.weights.wiring import Wiring


def load_weights(
    model: keras.Layer,
    path: str | os.PathLike[str] | Mapping[str, Any],
    scope: str | None = None,
    forget_bias: float | None = None,
    strict: bool = True,
    *,
    optimizer: keras.Optimizer | Literal[False] | None = None,
    names: matching.Renaming | None = None,
    flatten: flattening.Flatten = None,
    accept: doubts.Accept = (),
) -> LoadReport:
    """Loads weights from TensorFlow, any Keras or PyTorch. It works out the format by itself.

    A load is right, or it is refused: everything is read and checked before anything is set, so
    after an error the model is as it was. No code from the file is run.

    Args:
        model: A built model, or a single layer.
        path: A checkpoint prefix, any of its files, or its folder; a SavedModel; a `.h5`,
            `.weights.h5` or `.keras` file; a `torch.save` or safetensors file; or a state dict.
        scope: The part of the file to load: a variable scope, the keyword given to
            `tf.train.Checkpoint`, or a layer's or module's name. Needed only if several parts fit.
        forget_bias: What a TF1 LSTM cell added to its forget gate. None takes the default of the
            cell that the file names.
        strict: Whether it is an error if a layer of the model finds no weights, or one of the
            file no place. If false, all that fits is loaded, and the report lists the rest.
        optimizer: Gets the file's optimizer state, or else the load is refused. None gives the
            state to the model's own optimizer, if it fits. False loads the weights alone.
        names: The file's names of layers, or of models around them, each with its name in `model`.
            A stack of recurrent layers may have a list. Or a function from a layer's name in the
            file to its name in `model`. `a.b` and `a/b` match `a_b` without this.
        flatten: Where PyTorch has an image's channels when it flattens it. None follows the
            model's graph. "channels_first" settles what the graph does not tell, and
            "channels_last" reorders nothing.
        accept: The kinds of doubt that you have checked: "guess", "left_over", "activation",
            "epsilon", "padding", "flatten" and "setting". The report lists them.

    Returns:
        What was loaded, converted, accepted and left over.

    Raises:
        FileNotFoundError: If there is no checkpoint at `path`.
        CheckpointError: If the file is damaged or does not fit the model, or if there is a doubt
            that the model would compute what the saved one did.
    """
    accepted = doubts.accepted_kinds(accept)
    _check(names, optimizer)
    flattening.check(flatten)
    if forget_bias is not None:
        forget_bias = check_number("forget_bias", forget_bias)
    with readers.open_contents(path, forget_bias) as contents:
        is_pytorch = contents.format == "pytorch"
        layers = (
            modules.of_model(model)
            if is_pytorch
            else targets.built_targets(model, contents.is_by_position)
        )
        wiring, orders = Wiring(model), {}
        if is_pytorch:
            orders = flattening.plan(layers, wiring, flatten)
            contents.layers = modules.of_file(contents.layers, layers)
        chooser = Chooser.of(model, wiring, contents, partial=not strict)
        matched = matching.match(contents, layers, scope, names or {}, chooser)
        pairs, loaded = matched.pairs, [pair.target for pair in matched.pairs]

        found = [*guesses.doubts(pairs), *left_over.doubts(matched, scope is not None, strict)]
        if is_pytorch:
            flattening.apply(orders, pairs)
            found += from_pytorch.doubts(loaded, wiring, is_whole=len(loaded) == len(layers))
            found += [*from_pytorch.without_module(loaded), *flattening.doubts(orders, loaded)]
        else:
            found += settings.doubts(contents, pairs, wiring)
            found += settings.of_vocabularies(contents, model, wiring)
        doubts.settle(found, accepted, guesses.names(pairs))
        found += from_pytorch.remarks(loaded) if is_pytorch else ()
        report = fill(model, layers, contents, pairs, found, optimizer)
    if is_pytorch:
        spellings.remember(pairs)
    return report


def fill(
    model: keras.Layer,
    layers: list[Target],
    contents: Contents,
    pairs: list[Pair],
    accepted: list[Doubt],
    optimizer: keras.Optimizer | Literal[False] | None,
) -> LoadReport:
    """Reads all the values, and only then sets them."""
    sources = {weight: stored for pair in pairs for weight, stored in pair.sources.items()}
    values = {weight: _read(stored, weight) for weight, stored in sources.items()}
    state = _optimizer_state(model, optimizer, contents, layers, pairs)
    used = {key for stored in sources.values() for key in stored.keys} | state.keys
    report = LoadReport(
        contents.format,
        loaded={weight.label: stored.keys for weight, stored in sources.items()},
        converted={p.target.label: "; ".join(p.conversions) for p in pairs if p.conversions},
        left_over=[key for key in contents.keys if key not in used],
        missing=[w.label for layer in layers for w in layer.weights.values() if w not in sources],
        optimizer=state.outcome,
        guesses=doubts.sentences(doubt for doubt in accepted if doubt.kind == "guess"),
        warnings=doubts.sentences(doubt for doubt in accepted if doubt.kind != "guess"),
        notes=[*contents.notes, *state.notes()],
    )
    targets.assign(values)
    for variable, value in state.values:
        variable.assign(value)
    _finalize(model)
    return report


def _check(names: Any, optimizer: Any) -> None:
    if names is not None and not isinstance(names, Mapping) and not callable(names):
        raise TypeError(f"`names` must be a dict or a function. Received: {names!r}.")
    if (
        optimizer is not None
        and optimizer is not False
        and not isinstance(optimizer, keras.Optimizer)
    ):
        raise TypeError(
            f"`optimizer` must be a Keras optimizer, None or False. Received: {optimizer!r}."
        )


def _optimizer_state(
    model: keras.Layer,
    given: keras.Optimizer | Literal[False] | None,
    contents: Contents,
    layers: list[Target],
    pairs: list[Pair],
) -> optimizer_state.State:
    if given is False:
        has_state = contents.optimizers or contents.has_old_optimizer
        return optimizer_state.State("not asked for" if has_state else "")
    optimizer = given or getattr(model, "optimizer", None)
    state = optimizer_state.carry(contents, model, optimizer, layers, pairs)
    if given is not None and not state.values:
        raise CheckpointError(
            f"`optimizer` cannot get its state: it is {state.outcome or 'not in the file'}. "
            "To load the weights alone, pass `optimizer=False`."
        )
    if optimizer is not None and state.outcome and not state.values:
        message = f"The optimizer is left as it was: the file's state was {state.outcome}."
        warnings.warn(message, OptimizerStateWarning, stacklevel=4)
    return state


def _read(stored: Stored, weight: Weight) -> np.ndarray:
    value = np.asarray(stored.read())
    if (value.dtype.name in ("int8", "uint8")) != (weight.dtype in ("int8", "uint8")):
        raise CheckpointError(
            f"{stored.keys[0]!r} is {value.dtype}, and {weight.label} is {weight.dtype}. Quantize "
            "the model before loading only if it was saved quantized."
        )
    with np.errstate(over="ignore", invalid="ignore"):
        cast = value.astype(weight.dtype)
    if value.dtype.kind == "f" and np.isfinite(cast).sum() < np.isfinite(value).sum():
        raise CheckpointError(
            f"{stored.keys[0]!r} has values too large for {weight.label}, which is "
            f"{weight.dtype}. Build the model with wider variables."
        )
    return cast


def _finalize(layer: keras.Layer) -> None:
    """Lets a layer renew what it derives from its weights, as `Normalization` must."""
    if internals.own_weights(layer) and hasattr(layer, "finalize_state"):
        layer.finalize_state()
    for sublayer in internals.sublayers(layer):
        _finalize(sublayer)
