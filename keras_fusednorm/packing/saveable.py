"""The base of layers that train one flat buffer, but save their stock twin's weights."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import Tensor, backend
from keras_fusednorm.ops.arguments import as_tensor
from keras_fusednorm.packing import optimizers, slots
from keras_fusednorm.packing.layout import Field, Layout
from keras_fusednorm.packing.naming import StockNamed
from keras_fusednorm.packing.penalties import BufferConstraint, BufferRegularizer
from keras_fusednorm.packing.restores import GuardsRestores
from keras_fusednorm.packing.twin import StandIn, named_weights


class SaveableLayer(StockNamed, GuardsRestores, keras.Layer):
    """A layer that trains one flat variable, `buffer`, and whose files are a stock layer's.

    A subclass implements:

    - `stock_twin()`: a new, unbuilt stock layer that computes the same function.
    - `layout(input_shape)`: the `Field`s of the buffer, in order.
    - `call()`, which gets its weights from `self.unpack()`.

    The twin supplies the initial values, the regularizers, the constraints and the names in every
    file format. A weight of the twin that the layout leaves out, such as a moving mean, becomes
    an ordinary variable of this layer.

    Args:
        activity_regularizer: As for any Keras layer.
        trainable: Whether the buffer trains.
        dtype: The dtype policy, which the twin gets too.
        autocast: Whether inputs are cast to the compute dtype.
        name: The layer's name.
        **kwargs: Handed on to the next base class.
    """

    buffer: keras.Variable
    _unpacked: dict[str, keras.Variable]
    _own_part: Callable[[], StandIn]  # A function, so that Keras does not save it as a sublayer.
    _twin_edges: tuple[str, ...] = ()  # What a `tf.train.Checkpoint` sees of the twin.
    _why_no_checkpoint: str | None = None

    def __init__(
        self,
        *,
        activity_regularizer: Any = None,
        trainable: bool = True,
        dtype: Any = None,
        autocast: bool = True,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            activity_regularizer=activity_regularizer,
            trainable=trainable,
            dtype=dtype,
            autocast=autocast,
            name=name,
            **kwargs,
        )

    def stock_twin(self) -> keras.Layer:
        """Says what this layer stands in for.

        Returns:
            A new, unbuilt stock layer that computes the same function.
        """
        raise NotImplementedError(f"{type(self).__qualname__} must implement `stock_twin()`.")

    def layout(self, input_shape: tuple[int | None, ...]) -> Sequence[Field]:
        """Says where the twin's weights lie.

        Args:
            input_shape: The shape that the layer is being built for.

        Returns:
            The fields of the buffer, in order.
        """
        raise NotImplementedError(f"{type(self).__qualname__} must implement `layout()`.")

    @classmethod
    def config_from_stock(cls, layer: keras.Layer) -> dict[str, Any]:
        """The arguments that make this class the twin of `layer`.

        By default, those in the stock layer's config that `__init__` names.

        Args:
            layer: A stock layer.

        Returns:
            Keyword arguments for this class.
        """
        accepted = inspect.signature(cls.__init__).parameters
        return {key: value for key, value in layer.get_config().items() if key in accepted}

    def build(self, input_shape: Any) -> None:
        self._input_shape = tuple(input_shape)
        layout = Layout(self.layout(self._input_shape))
        with internals.outside_scopes(), backend.eagerly():
            twin = self._built_twin()
            weights = named_weights(twin)
            _check_layout(layout, weights)
            self._go_by(type(twin).__name__)
            self._shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
            self._make_variables(layout, weights)
            self._stand_in_for(twin, weights)

    def unpack(self) -> dict[str, Tensor]:
        """Reads the buffer, for `call`.

        Returns:
            Its weights by canonical name, as tensors that gradients flow through.
        """
        return self.buffer.buffer_layout.unpack(as_tensor(self.buffer))

    def canonical_weights(self) -> dict[str, np.ndarray]:
        """Copies every weight out, as the twin holds it.

        Returns:
            Arrays by canonical name, in the order of the twin's `weights`.
        """
        self._require_built()
        weights = self.buffer.buffer_layout.unpack(self.buffer.numpy())
        weights |= {name: variable.numpy() for name, variable in self._unpacked.items()}
        return {name: np.array(weights[name]) for name in self._shapes}

    def set_canonical_weights(self, weights: Mapping[str, Any]) -> None:
        """Sets every weight, or raises and sets none.

        Args:
            weights: As `canonical_weights` gives them.
        """
        self._require_built()
        if set(weights) != set(self._shapes):
            raise ValueError(
                f"Layer {self.name!r} needs exactly the weights {list(self._shapes)}. Missing: "
                f"{[name for name in self._shapes if name not in weights]}. Unknown: "
                f"{[name for name in weights if name not in self._shapes]}."
            )
        self._assign_some(weights)

    def to_stock(self) -> keras.Layer:
        """Makes the twin.

        Returns:
            A stock layer with a copy of this one's weights.
        """
        values = self.canonical_weights()
        twin = self._built_twin()
        for name, weight in named_weights(twin).items():
            weight.assign(values[name])
        twin.name, twin.activity_regularizer = self.name, self.activity_regularizer
        if not self.trainable:
            twin.trainable = False
        return twin

    @classmethod
    def from_stock(cls, layer: keras.Layer) -> Any:
        """Packs a stock layer, or raises `NotImplementedError` if anything would be lost.

        Args:
            layer: A built stock layer.

        Returns:
            A packed layer with a copy of its weights.
        """
        if not layer.built:
            raise ValueError(f"{layer.name!r} has no weights yet. Build it, or call it, first.")
        common = {"name": layer.name, "dtype": policy_of(layer), "trainable": layer.trainable}
        packed = cls(**{**cls.config_from_stock(layer), **common})
        packed.activity_regularizer = packed.activity_regularizer or layer.activity_regularizer
        packed.build(cls._input_shape_of(layer))
        if len(packed._shapes) != len(layer.weights):
            raise NotImplementedError(
                f"{cls.__qualname__} holds {list(packed._shapes)}, but {layer.name!r} has "
                f"{[weight.path for weight in layer.weights]}. Keep the stock layer."
            )
        packed.set_canonical_weights(dict(zip(packed._shapes, layer.get_weights())))
        packed._take_settings_from(dict(zip(packed._shapes, layer.weights)))
        return packed

    def save_own_variables(self, store: Any) -> None:
        if self.built:
            self._own_part().save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        self._require_built()
        self._own_part().load_own_variables(store)

    @classmethod
    def _input_shape_of(cls, layer: keras.Layer) -> tuple[int | None, ...]:
        config = layer.get_build_config() or {}
        shape = config.get("input_shape") or next(
            iter(config.get("shapes_dict", {}).values()), None
        )
        if shape is None:
            raise ValueError(f"{layer.name!r} does not record its input shape. Call it once first.")
        return tuple(shape)

    def _take_settings_from(self, weights: Mapping[str, keras.Variable]) -> None:
        """What was set on a stock layer's weights after it was built counts too."""
        layout = self.buffer.buffer_layout
        packed = {name: weights[name] for name in layout.shapes}
        if len({weight.trainable for weight in packed.values()}) > 1:
            frozen = [weight.path for weight in packed.values() if not weight.trainable]
            raise NotImplementedError(
                f"A buffer trains as a whole, but of {self.name!r} only {frozen} are frozen. Keep "
                "it as a stock layer."
            )
        self.buffer.trainable = self.buffer.trainable and all(w.trainable for w in packed.values())
        self.buffer.regularizer = BufferRegularizer.of(layout, packed)
        self.buffer.constraint = BufferConstraint.of(layout, packed)

    def _built_twin(self) -> keras.Layer:
        twin = self.stock_twin()
        if twin.dtype_policy != policy_of(self):
            twin.dtype_policy = policy_of(self)
        twin.build(self._input_shape)
        return twin

    def _make_variables(self, layout: Layout, weights: Mapping[str, keras.Variable]) -> None:
        packed = {name: weights[name] for name in layout.shapes}
        initial = layout.pack({name: w.numpy() for name, w in packed.items()}, self.variable_dtype)
        buffer = self.add_weight(
            name="buffer",
            shape=(layout.size,),
            initializer=functools.partial(_copy_of, initial),
            trainable=any(weight.trainable for weight in packed.values()),
            autocast=False,
        )
        buffer.buffer_layout = layout
        buffer.regularizer = BufferRegularizer.of(layout, packed)
        buffer.constraint = BufferConstraint.of(layout, packed)
        unpacked = {
            name: self.add_weight(
                name=name.replace("/", "_"),
                shape=weight.shape,
                dtype=weight.dtype,
                initializer=functools.partial(_copy_of, weight.numpy()),
                trainable=weight.trainable,
                regularizer=weight.regularizer,
                constraint=weight.constraint,
                aggregation=weight.aggregation,
                autocast=False,
            )
            for name, weight in weights.items()
            if name not in packed
        }
        by_name = {variable.name: variable for variable in unpacked.values()}
        internals.set_untracked(self, **by_name, buffer=buffer, _unpacked=unpacked)

    def _stand_in_for(self, twin: keras.Layer, weights: Mapping[str, keras.Variable]) -> None:
        """Copies the twin's structure, as HDF5 files and as object checkpoints see it."""
        stand_in = StandIn(twin, {id(weight): name for name, weight in weights.items()}, self)
        children = {name: getattr(stand_in, name) for name in stand_in.attributes}
        internals.set_untracked(self, _own_part=lambda: stand_in, **children)
        self._show_weights(self, stand_in.weight_names)
        self._show_optimizers(weights, backend.show_twin(self, twin, weights))

    def _show_optimizers(
        self, weights: Mapping[str, keras.Variable], views: Mapping[str, Any]
    ) -> None:
        """Tells any optimizer that trains this layer what it would train in the twin."""
        is_frozen = not any(weight.trainable for weight in weights.values())
        trained = [
            slots.Weight(
                holder=self._unpacked.get(name, self.buffer),
                shape=self._shapes[name],
                name=None if name in self._unpacked else name,
                view=views.get(name),
            )
            for name, weight in weights.items()
            if weight.trainable or is_frozen
        ]
        twin_weights = slots.TwinWeights(trained)
        for weight in trained:
            weight.holder.twin_weights = twin_weights
        optimizers.watch()

    def _show_weights(self, part: keras.Layer, names: Sequence[str]) -> None:
        """Lets `layer.gamma` or `layer.cell.kernel` be read and assigned to, as the twin's can."""
        for name in names:
            attribute = name.rpartition("/")[2]
            if getattr(part, attribute, None) is None and name not in self._unpacked:
                view = internals.VariableView(
                    self.buffer,
                    attribute,
                    self._shapes[name],
                    functools.partial(self._read_one, name),
                    functools.partial(self._assign_one, name),
                )
                internals.set_untracked(part, **{attribute: view})

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        """TensorFlow's checkpoints get the twin's tree of names, and a SavedModel the variables."""
        children = dict(super()._trackable_children(save_type, **kwargs))
        if save_type == "savedmodel":
            children = {name: c for name, c in children.items() if name not in self._twin_edges}
            real = enumerate([*self.variables, *(getattr(self, "states", None) or ())])
            return {**children, **{f"variable_{i}": variable for i, variable in real}}
        if self._why_no_checkpoint:
            raise NotImplementedError(self._why_no_checkpoint)
        return children

    def _assign_one(self, name: str, value: Any) -> None:
        self._assign_some({name: value})

    def _read_one(self, name: str) -> Tensor:
        return as_tensor(self._unpacked[name]) if name in self._unpacked else self.unpack()[name]

    def _assign_some(self, weights: Mapping[str, Any]) -> None:
        for name, value in weights.items():
            if (
                shape := tuple(value.shape if hasattr(value, "shape") else np.shape(value))
            ) != self._shapes[name]:
                raise ValueError(
                    f"Weight {name!r} of layer {self.name!r} has shape {self._shapes[name]}. "
                    f"Received: shape {shape}. Check the layer's sizes against the source's."
                )
        dtypes = {name: self._unpacked.get(name, self.buffer).dtype for name in weights}
        values = {name: as_tensor(value, dtypes[name]) for name, value in weights.items()}
        self.buffer.assign(self.buffer.buffer_layout.replace(as_tensor(self.buffer), values))
        for name in values.keys() & self._unpacked.keys():
            self._unpacked[name].assign(values[name])

    def _require_built(self) -> None:
        if "buffer" not in vars(self):
            raise ValueError(f"{self.name!r} has no weights yet. Build it, or call it, first.")


def policy_of(layer: keras.Layer) -> keras.DTypePolicy:
    """Its own, if it was given a map of policies by path."""
    policy = layer.dtype_policy
    if isinstance(policy, keras.dtype_policies.DTypePolicyMap):
        return policy[layer.path] if layer.path else policy.default_policy
    return policy


def _check_layout(layout: Layout, weights: Mapping[str, keras.Variable]) -> None:
    shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
    for name, shape in layout.shapes.items():
        if shapes.get(name) != shape:
            raise ValueError(
                f"Each field must name a weight of the stock twin, with its shape. Received: "
                f"{name!r} of shape {shape}. The twin has {shapes}."
            )


def _copy_of(value: np.ndarray, shape: Any, dtype: Any = None) -> Tensor:
    return keras.ops.convert_to_tensor(value, dtype)
