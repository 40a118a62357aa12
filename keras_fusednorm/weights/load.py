"""`load_weights`: any supported file into stock, fused or packed layers, all or nothing."""

import dataclasses
import os
import warnings

import keras
import numpy as np

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import backend
from keras_fusednorm.errors import CheckpointError, OptimizerStateWarning
from keras_fusednorm.ops.arguments import check_number
from keras_fusednorm.weights import matching, optimizer_state, readers, targets
from keras_fusednorm.weights.contents import Contents, Stored
from keras_fusednorm.weights.targets import Target, Weight


@dataclasses.dataclass(frozen=True, repr=False)
class LoadReport:
    """What `load_weights` did. Print it for a summary.

    Attributes:
        format: The file's format, such as "tf1-name" or "keras2-h5".
        loaded: For each weight that was set, the keys in the file that it came from.
        converted: For each layer whose values were rearranged, how.
        left_over: The keys in the file that were not used.
        missing: The model's weights that were not set. Empty unless `strict=False`.
        optimizer: What became of the optimizer's state; empty if the file has none.
    """

    format: str
    loaded: dict[str, tuple[str, ...]]
    converted: dict[str, str]
    left_over: list[str]
    missing: list[str]
    optimizer: str

    def __repr__(self) -> str:
        lines = [f"Loaded {len(self.loaded)} weights from a {self.format} file."]
        sections = {
            "Loaded": [f"{label} <- {', '.join(keys)}" for label, keys in self.loaded.items()],
            "Converted": [f"{label}: {how}" for label, how in self.converted.items()],
            "Not set in the model": self.missing,
            "Left over in the file": self.left_over,
        }
        for title, items in sections.items():
            if items:
                lines += [f"{title}:", *(f"  {item}" for item in items)]
        if self.optimizer:
            lines.append(f"Optimizer state: {self.optimizer}.")
        return "\n".join(lines)


def load_weights(
    model: keras.Layer,
    path: str | os.PathLike[str],
    scope: str | None = None,
    forget_bias: float | None = None,
    strict: bool = True,
    *,
    optimizer: keras.Optimizer | None = None,
) -> LoadReport:
    """Loads a TensorFlow 1, Keras 2 or Keras 3 file, whose format it works out by itself.

    Everything is read and checked before anything is set, so after an error the model is as it
    was. No code from the file is run.

    Args:
        model: A built model, or a single layer.
        path: A checkpoint prefix, any of its files, or its folder; a SavedModel; or a `.h5`,
            `.weights.h5` or `.keras` file.
        scope: The part of the file to load: a variable scope, the keyword given to
            `tf.train.Checkpoint`, or a layer's name. Needed only if several parts fit.
        forget_bias: What a TF1 LSTM cell added to its forget gate. None takes the default of the
            cell that the file names.
        strict: Whether it is an error if a layer of the model finds no weights, or if the file's
            model is deeper than this one. If false, the report lists them.
        optimizer: Gets the file's optimizer state. By default, the one the model is compiled with.

    Raises:
        FileNotFoundError: If there is no checkpoint at `path`.
        CheckpointError: If the file is damaged, or does not fit the model in exactly one way.
    """
    if not isinstance(model, keras.Layer):
        raise TypeError(f"`model` must be a Keras model or layer. Received: {model!r}.")
    if forget_bias is not None:
        forget_bias = check_number("forget_bias", forget_bias)
    layers = targets.targets_of(model)
    if not layers:
        raise ValueError(f"{model.name!r} has no weights yet. Build it, or call it, first.")
    if optimizer is None:
        optimizer = getattr(model, "optimizer", None)

    with readers.open_contents(path, forget_bias) as contents:
        if contents.format == "keras3-savedmodel":
            raise NotImplementedError(
                f"{path} is an export for inference, which does not say whose each weight is. Open "
                "it with `tf.saved_model.load`, or save the model as .keras or .weights.h5."
            )
        pairs = matching.match(contents, layers, scope, strict)
        sources = {w: s for pair in pairs for w, s in (matching.pair_weights(*pair) or {}).items()}
        values = {weight: _read(stored, weight) for weight, stored in sources.items()}
        state, state_keys, outcome = _optimizer_state(contents, model, optimizer, layers, sources)

    if optimizer is not None and outcome and not state:
        message = f"The optimizer starts afresh: the file's state was {outcome}."
        warnings.warn(message, OptimizerStateWarning, stacklevel=2)
    targets.assign(values)
    for variable, value in state:
        variable.assign(value)
    _finalize(model)

    used = {key for stored in sources.values() for key in stored.keys} | state_keys
    return LoadReport(
        contents.format,
        loaded={weight.label: stored.keys for weight, stored in sources.items()},
        converted={target.label: saved.conversion for target, saved in pairs if saved.conversion},
        left_over=[key for key in contents.keys if key not in used],
        missing=[w.label for layer in layers for w in layer.weights.values() if w not in sources],
        optimizer=outcome,
    )


def _read(stored: Stored, weight: Weight) -> np.ndarray:
    value = np.asarray(stored.read())
    with np.errstate(over="ignore"):
        cast = value.astype(weight.variable.dtype)
    if value.dtype.kind == "f" and np.isfinite(cast).sum() < np.isfinite(value).sum():
        raise CheckpointError(
            f"{stored.keys[0]!r} has values too large for {weight.label}, which is "
            f"{weight.variable.dtype}. Build the model with wider variables."
        )
    return cast


def _optimizer_state(
    contents: Contents,
    model: keras.Layer,
    optimizer: keras.Optimizer | None,
    layers: list[Target],
    sources: dict[Weight, Stored],
) -> tuple[list[tuple[keras.Variable, np.ndarray]], set[str], str]:
    """The values to assign, the keys that they came from, and a word for the report."""
    if contents.has_old_optimizer:
        return [], set(), "not carried, since it is from TensorFlow 1 or Keras 2"
    if not contents.optimizers:
        return [], set(), ""
    if optimizer is None:
        return [], set(), "not carried, since the model has no optimizer"
    if len(sources) < sum(len(layer.weights) for layer in layers):
        return [], set(), "not carried, since only part of the model was loaded"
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
