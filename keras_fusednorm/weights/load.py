"""`load_weights`: any supported file into stock, fused or packed layers, all or nothing."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import keras

from keras_fusednorm.errors import CheckpointError, OptimizerStateWarning
from keras_fusednorm.ops.arguments import check_number
from keras_fusednorm.weights import doubts, matching, optimizer_state, readers, targets, values
from keras_fusednorm.weights.checks import from_pytorch, guesses, left_over, settings
from keras_fusednorm.weights.contents import Contents
from keras_fusednorm.weights.doubts import Doubt
from keras_fusednorm.weights.lookalikes import Chooser
from keras_fusednorm.weights.pairing import Pair
from keras_fusednorm.weights.pytorch import flattening, running, spellings
from keras_fusednorm.weights.pytorch.port import Porter
from keras_fusednorm.weights.report import LoadReport
from keras_fusednorm.weights.targets import Target
from keras_fusednorm.weights.wiring import Wiring


def load_weights(
    model: keras.Layer,
    path: str | os.PathLike[str] | Mapping[str, Any] | Any,
    scope: str | None = None,
    forget_bias: float | None = None,
    strict: bool = True,
    *,
    optimizer: keras.Optimizer | Literal[False] | None = None,
    names: matching.Renaming | None = None,
    flatten: flattening.Flatten = None,
    accept: doubts.Accept = (),
    example: Any = None,
) -> LoadReport:
    """Loads weights from TensorFlow, any Keras or PyTorch. It works out the format by itself.

    A load is right, or it is refused: everything is read and checked before anything is set, so
    after an error the model is as it was. No code from the file is run.

    Args:
        model: A built model, or a single layer.
        path: A checkpoint prefix, any of its files, or its folder; a SavedModel; a `.h5`,
            `.weights.h5` or `.keras` file; an Orbax folder or a state tree; a `torch.save` or
            safetensors file; a state dict, or the PyTorch module itself.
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
        example: With a PyTorch module, a small batch as `model` takes it. Both run on it, and the
            load is refused if they differ.

    Returns:
        What was loaded, converted, accepted, left over and proved.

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
    is_module = running.is_module(path)
    if example is not None and not is_module:
        raise TypeError(
            "`example` needs the PyTorch module itself, to run it. Load the file into the module, "
            f"and pass that. Received: a {type(path).__name__}."
        )
    source: Any = getattr(path, "_orig_mod", path) if is_module else path  # Of `torch.compile`.
    with readers.open_contents(source, forget_bias) as contents:
        targets.built_targets(model)  # Raises unless it is a built model.
        wiring = Wiring(model)

        def match(contents: Contents, layers: list[Target]) -> matching.Matching:
            chooser = Chooser.of(model, wiring, contents, partial=not strict)
            return matching.match(contents, layers, scope, names or {}, chooser)

        def settle(matched: matching.Matching, found: list[Doubt]) -> list[Doubt]:
            found = [*found, *left_over.doubts(matched, wiring, scope is not None, strict)]
            doubts.settle(found, accepted, guesses.names(matched.pairs))
            return found

        if contents.format != "pytorch":
            layers = targets.built_targets(model, contents.is_by_position)
            matched = match(contents, layers)
            found = [
                *guesses.doubts(matched.pairs),
                *settings.doubts(contents, matched.pairs, wiring),
            ]
            found += settings.of_vocabularies(contents, model, wiring)
            return fill(model, layers, contents, matched.pairs, settle(matched, found), optimizer)

        porter = Porter(model, wiring, contents, match)
        port = (
            porter.from_module(source, example, flatten)
            if is_module
            else porter.from_state_dict(flatten)
        )
        found = settle(port.matched, port.doubts)
        found += from_pytorch.remarks([pair.target for pair in port.matched.pairs])
        report = fill(model, port.layers, contents, port.pairs, found, optimizer)
    spellings.remember(port.matched.pairs)
    return dataclasses.replace(report, error=port.error, unchecked=port.unchecked)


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
    weights = values.read(pairs)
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
    values.assign(model, weights)
    for variable, value in state.values:
        variable.assign(value)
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
