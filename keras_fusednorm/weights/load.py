"""`load_weights`: any supported file into stock, fused or packed layers, all or nothing."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import backend
from keras_fusednorm.errors import CheckpointError, LoadWarning, OptimizerStateWarning
from keras_fusednorm.ops.arguments import check_number
from keras_fusednorm.weights import caveats, matching, optimizer_state, pytorch, readers, targets
from keras_fusednorm.weights.contents import Contents, Stored
from keras_fusednorm.weights.lookalikes import Chooser
from keras_fusednorm.weights.pairing import Pair
from keras_fusednorm.weights.targets import Target, Weight


@dataclasses.dataclass(frozen=True, repr=False)
class LoadReport:
    """What `load_weights` did. Print it for a summary.

    Attributes:
        format: The file's format, such as "tf1-name", "keras2-h5" or "pytorch".
        loaded: For each weight that was set, the keys in the file that it came from.
        converted: For each layer whose values were rearranged, how.
        left_over: The keys in the file that were not used.
        missing: The model's weights that were not set. Empty unless `strict=False`.
        optimizer: What became of the optimizer's state; empty if the file has none.
        guesses: Each choice that neither names nor the format settled. Check them.
        warnings: How the model may differ from the saved one, though its weights are right.
    """

    format: str
    loaded: dict[str, tuple[str, ...]]
    converted: dict[str, str]
    left_over: list[str]
    missing: list[str]
    optimizer: str
    guesses: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)

    def __repr__(self) -> str:
        lines = [f"Loaded {len(self.loaded)} weights from a {self.format} file."]
        sections = {
            "Loaded": [f"{label} <- {', '.join(keys)}" for label, keys in self.loaded.items()],
            "Converted": [f"{label}: {how}" for label, how in self.converted.items()],
            "Not set in the model": self.missing,
            "Left over in the file": self.left_over,
            "A guess": self.guesses,
            "Warnings": self.warnings,
        }
        for title, items in sections.items():
            if items:
                lines += [f"{title}:", *(f"  {item}" for item in items)]
        if self.optimizer:
            lines.append(f"Optimizer state: {self.optimizer}.")
        return "\n".join(lines)


def load_weights(
    model: keras.Layer,
    path: str | os.PathLike[str] | Mapping[str, Any],
    scope: str | None = None,
    forget_bias: float | None = None,
    strict: bool = True,
    *,
    optimizer: keras.Optimizer | None = None,
    names: matching.Renaming | None = None,
) -> LoadReport:
    """Loads weights from TensorFlow, any Keras or PyTorch. It works out the format by itself.

    Everything is read and checked before anything is set, so after an error the model is as it
    was. No code from the file is run. A guess, or a setting that differs from the file's, is in
    the report and raises a `LoadWarning`.

    Args:
        model: A built model, or a single layer.
        path: A checkpoint prefix, any of its files, or its folder; a SavedModel; a `.h5`,
            `.weights.h5` or `.keras` file; a `torch.save` or safetensors file; or a state dict.
        scope: The part of the file to load: a variable scope, the keyword given to
            `tf.train.Checkpoint`, or a layer's or module's name. Needed only if several parts fit.
        forget_bias: What a TF1 LSTM cell added to its forget gate. None takes the default of the
            cell that the file names.
        strict: Whether it is an error if a layer of the model finds no weights, or if the file's
            model is deeper than this one. If false, the report lists them.
        optimizer: Gets the file's optimizer state. By default, the one the model is compiled with.
        names: The file's names of layers, or of models around them, each with its name in `model`.
            A stack of recurrent layers may have a list. `a.b` and `a/b` match `a_b` without this.

    Returns:
        What was loaded, converted, guessed and left over.

    Raises:
        FileNotFoundError: If there is no checkpoint at `path`.
        CheckpointError: If the file is damaged, or does not fit the model in exactly one way.
    """
    if forget_bias is not None:
        forget_bias = check_number("forget_bias", forget_bias)
    if names is not None and not isinstance(names, Mapping):
        raise TypeError(f"`names` must map the file's names to the model's. Received: {names!r}.")
    with readers.open_contents(path, forget_bias) as contents:
        layers = targets.built_targets(model, as_saved=contents.format == "keras3-h5")
        automatic = targets.automatic_names(model)
        if contents.format == "pytorch":
            layers = list(pytorch.as_modules(layers))
            # PyTorch makes up no names: a module `dense` is called so on purpose, unless it came
            # from Keras along with a `dense_1`.
            stems = (name.rpartition("_") for saved in contents.layers for name in saved.names)
            automatic &= {stem for stem, _, number in stems if number.isdigit()}
        pairs = matching.match(
            contents, layers, scope, names or {}, Chooser(automatic, partial=not strict)
        )
        return fill(model, layers, contents, pairs, optimizer or getattr(model, "optimizer", None))


def fill(
    model: keras.Layer,
    layers: list[Target],
    contents: Contents,
    pairs: list[Pair],
    optimizer: keras.Optimizer | None,
) -> LoadReport:
    """Reads the values, warns, and only then sets them."""
    sources = {weight: stored for pair in pairs for weight, stored in pair.sources.items()}
    values = {weight: _read(stored, weight) for weight, stored in sources.items()}
    state, state_keys, outcome = _optimizer_state(contents, model, optimizer, layers, pairs)
    used = {key for stored in sources.values() for key in stored.keys} | state_keys
    report = LoadReport(
        contents.format,
        loaded={weight.label: stored.keys for weight, stored in sources.items()},
        converted={p.target.label: "; ".join(p.conversions) for p in pairs if p.conversions},
        left_over=[key for key in contents.keys if key not in used],
        missing=[w.label for layer in layers for w in layer.weights.values() if w not in sources],
        optimizer=outcome,
        guesses=[*contents.notes, *dict.fromkeys(pair.guess for pair in pairs if pair.guess)],
        warnings=caveats.of(model, pairs),
    )

    if optimizer is not None and outcome and not state:
        message = f"The optimizer starts afresh: the file's state was {outcome}."
        warnings.warn(message, OptimizerStateWarning, stacklevel=3)
    if doubts := [*(f"A guess: {guess}" for guess in report.guesses), *report.warnings]:
        warnings.warn("\n".join(doubts), LoadWarning, stacklevel=3)
    targets.assign(values)
    for variable, value in state:
        variable.assign(value)
    _finalize(model)
    return report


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


def _optimizer_state(
    contents: Contents,
    model: keras.Layer,
    optimizer: keras.Optimizer | None,
    layers: list[Target],
    pairs: list[Pair],
) -> tuple[list[tuple[keras.Variable, np.ndarray]], set[str], str]:
    """The values to assign, the keys that they came from, and a word for the report."""
    if contents.has_old_optimizer:
        return [], set(), "not carried, since it is from TensorFlow 1 or Keras 2"
    if not contents.optimizers:
        return [], set(), ""
    if optimizer is None:
        return [], set(), "not carried, since the model has no optimizer"
    if len(pairs) < len(layers):
        return [], set(), "not carried, since only part of the model was loaded"
    places = {target.h5_path for target in layers}
    if any(p.saved.path != p.target.h5_path and p.saved.path in places for p in pairs) and (
        {pair.saved.path for pair in pairs} == places
    ):  # An HDF5 file lists its slots in the order of its own model's layers.
        return [], set(), "not carried, since layers have changed places"
    sources = {weight: stored for pair in pairs for weight, stored in pair.sources.items()}
    for saved in contents.optimizers:
        if not optimizer.built:
            with backend.beside(model.weights[0]):
                optimizer.build(model.trainable_variables)
        try:
            values = optimizer_state.translate(saved, optimizer, layers, sources)
        except optimizer_state.CannotCarry as error:
            reason = str(error)
            continue
        keys = {key for stored in (*saved.variables, *(saved.trained or ())) for key in stored.keys}
        return list(zip(optimizer.variables, values)), keys, "carried over"
    return [], set(), f"not carried, since {reason}"


def _finalize(layer: keras.Layer) -> None:
    """Lets a layer renew what it derives from its weights, as `Normalization` must."""
    if internals.own_weights(layer) and hasattr(layer, "finalize_state"):
        layer.finalize_state()
    for sublayer in internals.sublayers(layer):
        _finalize(sublayer)
