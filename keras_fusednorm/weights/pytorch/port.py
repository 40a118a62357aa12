"""Plans a load from PyTorch. Given the module and an example, it proves that plan by running it."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights import doubts, pairing, values
from keras_fusednorm.weights.checks import from_module, from_pytorch, guesses, padding
from keras_fusednorm.weights.contents import Contents, grouped, listed
from keras_fusednorm.weights.doubts import Doubt
from keras_fusednorm.weights.matching import Matching
from keras_fusednorm.weights.pairing import Pair
from keras_fusednorm.weights.pytorch import flattening, modules, running, watching
from keras_fusednorm.weights.pytorch.flattening import Flatten, Orders
from keras_fusednorm.weights.pytorch.proof import Comparison
from keras_fusednorm.weights.targets import Target
from keras_fusednorm.weights.wiring import Wiring

# As a share of the largest value. Two frameworks' float32 outputs usually agree to 1e-6.
TOLERANCE, HALF_TOLERANCE = 1e-4, 3e-2
_UNPROVED = (
    "A state dict records no activations, strides, padding, numbers of heads or wiring, so those "
    "were not checked. To prove the port, pass the module itself, with `example=` a batch."
)
_NOT_RUN = (
    "The module was not run, so its activations, padding and wiring were not checked. To prove "
    "the port, pass `example=` a batch."
)


@dataclasses.dataclass
class Port:
    layers: list[Target]
    matched: Matching  # Its pairs have yet to be reordered for flattened images.
    orders: dict[Target, Orders]
    doubts: list[Doubt] = dataclasses.field(default_factory=list)
    error: float | None = None  # If it was proved.
    unchecked: str = ""

    @property
    def pairs(self) -> list[Pair]:
        return flattening.applied(self.orders, self.matched.pairs)

    @property
    def missing(self) -> list[Target]:
        loaded = {pair.target for pair in self.matched.pairs}
        return [target for target in self.layers if target not in loaded]


@dataclasses.dataclass
class Porter:
    """Of one model and one source. `match` pairs the layers of the two."""

    model: keras.Layer
    wiring: Wiring
    contents: Contents
    match: Callable[[Contents, list[Target]], Matching]

    def from_state_dict(self, flatten: Flatten) -> Port:
        layers = modules.of_model(self.model)
        orders = flattening.plan(layers, self.wiring, flatten)
        cut = modules.of_file(self.contents.layers, layers)
        matched = self.match(dataclasses.replace(self.contents, layers=cut), layers)
        port = Port(layers, matched, orders, unchecked=_UNPROVED)
        port.doubts = self._doubts(port, matched.pairs)
        return port

    def from_module(self, module: Any, example: Any, flatten: Flatten) -> Port:
        parts = dict(module.named_modules(remove_duplicate=False))
        if example is None:
            port = self.from_state_dict(flatten)
            port.unchecked, comparison = _NOT_RUN, None
        else:
            port, comparison = self._best_trial(module, _lively(example), flatten)
        pairs = port.matched.pairs
        unlike = list(from_module.doubts(parts, pairs, self.wiring))
        if comparison is not None:
            _require(comparison, unlike)
            self._take_proof(port, comparison)
        settled = [d for d in port.doubts if from_module.settles(d, parts, pairs, self.wiring)]
        port.doubts = unlike + [doubt for doubt in port.doubts if doubt not in settled]
        return port

    def _doubts(self, port: Port, pairs: list[Pair]) -> list[Doubt]:
        loaded = [pair.target for pair in pairs]
        return [
            *guesses.doubts(pairs),
            *from_pytorch.doubts(loaded, self.wiring, is_whole=not port.missing),
            *from_pytorch.without_module(loaded),
            *flattening.doubts(port.orders, loaded),
        ]

    def _best_trial(
        self, module: Any, example: Any, flatten: Flatten
    ) -> tuple[Port, Comparison | None]:
        """The first that holds, or else the one that gets furthest."""
        inputs = getattr(self.model, "inputs", None) or ()
        runs = running.runs(module, example, [x.name for x in inputs])
        layers = [dataclasses.replace(s, order="run", series="") for s in self.contents.layers]
        layers.sort(key=lambda layer: runs[0].place_of(layer.module or ""))
        self.contents = dataclasses.replace(self.contents, layers=layers)

        def compare(port: Port) -> Comparison | None:
            return self._compare(port, example, runs, _tolerance(self.model, module))

        failures = []
        for port in self._ports(flatten):
            if (comparison := compare(port)) is None:
                port.unchecked = (
                    "Nothing was proved: the model begins with layers that were not set."
                )
                return port, None
            port, comparison = _with_better_guesses(port, comparison, compare)
            if comparison.holds:
                return port, comparison
            failures.append((port, comparison))
        return max(failures, key=lambda failure: failure[1].reach())

    def _ports(self, flatten: Flatten) -> Iterator[Port]:
        """The graph's own reading of flattened images comes first, and the run settles the rest."""
        yield (port := self.from_state_dict(flatten))
        if flatten is None and port.orders:
            if any(orders.doubt for orders in port.orders.values()):
                yield self.from_state_dict("channels_first")
            yield self.from_state_dict("channels_last")

    def _compare(
        self, port: Port, example: Any, runs: list[running.Run], tolerance: float
    ) -> Comparison | None:
        """With the run that fits best. None if every loaded layer depends on one that is not."""
        pairs = port.pairs
        loaded = values.read(pairs)
        with values.on_trial(self.model, loaded):
            ours = watching.run(self.model, example)
        if port.missing:
            # What stays the same when the other weights change depends on the loaded ones alone.
            unset = [weight for target in port.missing for weight in target.weights.values()]
            shaken = {weight: np.abs(_noise(weight.shape)).astype(weight.dtype) for weight in unset}
            with values.on_trial(self.model, loaded | shaken):
                ours = watching.unchanged(ours, watching.run(self.model, example))
        is_partial = bool(
            port.missing or any(_did_run(s.module, runs[0]) for s in port.matched.spare)
        )
        found = [Comparison(ours, run, pairs, tolerance, is_partial) for run in runs]
        if is_partial and not found[0].loaded:
            return None
        return next((each for each in found if each.holds), None) or max(
            found, key=Comparison.reach
        )

    def _take_proof(self, port: Port, comparison: Comparison) -> None:
        """Keeps only the doubts that this one example cannot settle."""
        shown = [c for c in comparison.loaded if not comparison.is_partial or comparison.agrees(c)]
        proved = {pair.target for call in comparison.loaded for pair in call.pairs}
        placed = {pair.target for call in shown for pair in call.pairs}
        rest = [pair for pair in port.matched.pairs if pair.target not in proved]
        guessed = [pair for pair in port.matched.pairs if pair.target in proved - placed]
        any_size = {
            call.operation.name
            for call in self.wiring.calls
            if any(a.size is None and a.stride > 1 for a in padding.axes_of(call, call.input_shape))
            and "Transpose" not in call.kind
        }
        open_ones = [d for d in port.doubts if d.kind == "padding" and d.subject in any_size]
        port.doubts = [*comparison.inner_doubts(), *guesses.doubts(guessed), *open_ones]
        port.doubts += self._doubts(port, rest) if rest else []
        port.error, port.unchecked = comparison.error, ""
        if rest:
            port.unchecked = (
                f"The proof does not reach {listed(pair.target.label for pair in rest)}: they did "
                "not run, or come after a layer that was not set."
            )
        elif beyond := comparison.beyond_the_proof():
            port.unchecked = (
                f"The module does not compute {listed(beyond)}, so the proof ends before."
            )


def _with_better_guesses(
    port: Port, comparison: Comparison, compare: Callable[[Port], Comparison | None]
) -> tuple[Port, Comparison]:
    """Exchanges the weights of layers that were paired on a guess, for as long as that helps."""
    while not comparison.holds or comparison.inner_doubts():
        for exchange in comparison.exchanges():
            other = dataclasses.replace(port, matched=_exchanged(port.matched, *exchange))
            if (result := compare(other)) and result.progress() > comparison.progress():
                port, comparison = other, result
                break
        else:
            break
    return port, comparison


def _require(comparison: Comparison, unlike: list[Doubt]) -> None:
    if not comparison.holds:
        opening = "The model computes something else than the module, so the load is refused."
        layout = f"The module got the example {comparison.theirs.layout}."
        settings = [f"- {sentence}" for sentence in doubts.sentences(unlike)]
        raise CheckpointError("\n".join([opening, comparison.explain(), *settings, layout]))


def _did_run(name: str | None, run: running.Run) -> bool:
    return name is not None and name in run.steps


def _exchanged(matched: Matching, first: Pair, second: Pair) -> Matching:
    """With the sources of two layers swapped. A layer such as attention is several pairs."""
    by_layer = grouped(matched.pairs, lambda pair: id(watching.layer_of(pair.target)))
    ours, others = (by_layer[id(watching.layer_of(pair.target))] for pair in (first, second))
    swapped: dict[Target, Pair] = {}
    for pair, other in (*zip(ours, others), *zip(others, ours)):
        if new := pairing.pair(pair.target, other.saved):
            swapped[pair.target] = dataclasses.replace(new, paired_by=pair.paired_by)
    return matched._replace(pairs=[swapped.get(pair.target, pair) for pair in matched.pairs])


def _lively(example: Any) -> Any:
    """As arrays. Zeros or ones, as people pass to build a model, would hide most differences."""

    example = _as_arrays(example)
    arrays = keras.tree.flatten(example)
    # Beside a real input, a constant one may be a mask or an initial state.
    if any(x.size and x.min() != x.max() for x in arrays) or arrays[0].dtype.kind != "f":
        return example
    arrays[0] = (arrays[0] + _noise(arrays[0].shape)).astype(arrays[0].dtype)
    return keras.tree.pack_sequence_as(example, arrays)


def _as_arrays(example: Any) -> Any:
    """A tokenizer gives a mapping of its own kind, and lists of numbers in it."""
    if isinstance(example, Mapping):
        return {name: _as_arrays(x) for name, x in example.items()}
    if isinstance(example, list | tuple) and not all(map(np.isscalar, keras.tree.flatten(example))):
        return [_as_arrays(x) for x in example]
    return np.asarray(example.numpy(force=True) if hasattr(example, "detach") else example)


def _noise(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).normal(size=shape)


def _tolerance(model: keras.Layer, module: Any) -> float:
    dtypes = [str(parameter.dtype) for parameter in module.parameters()]
    dtypes += [watching.layer_of(target).compute_dtype for target in modules.of_model(model)]
    return HALF_TOLERANCE if any(dtype.endswith("float16") for dtype in dtypes) else TOLERANCE
