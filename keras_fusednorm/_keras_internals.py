"""Every private part of Keras that this package leans on.

tests/test_keras_internals.py has a test for each, which fails when Keras changes it.
"""

import collections
import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import keras

from keras_fusednorm._private import about_a_class, private

_STATE = "keras.src.backend.common.global_state"
_get_global = private(_STATE, "get_global_attribute", "`accelerate`, and a packed layer,")
_set_global = private(_STATE, "set_global_attribute", "A packed layer")
# Newer releases of Keras have moved the class to a module of its own.
_AutocastScope = private(
    "keras.src.backend.common.autocast_scope", "AutocastScope", "`accelerate`"
) or private("keras.src.backend.common.variables", "AutocastScope", "`accelerate`")
_walk_saveable = private(
    "keras.src.saving.saving_lib", "_walk_saveable", "Matching a file's layers"
)
save_model = private("keras.src.saving.saving_lib", "save_model", "`convert`")  # Takes a stream.
snake_case = private("keras.src.utils.naming", "to_snake_case", "Matching a file's layers")
# JAX's tensors take no attributes, so Keras keeps their masks elsewhere.
mask_of = private(
    "keras.src.backend.common.masking", "get_keras_mask", "A mask beside a second input"
)
set_mask = private(
    "keras.src.backend.common.masking", "set_keras_mask", "A mask in a chain of layers"
)

ConvLSTMCell = private("keras.src.layers.rnn.conv_lstm", "ConvLSTMCell", "Speed")
draw_seed = private("keras.src.random.seed_generator", "draw_seed", "Speed")

WHY_NO_CHAINS = next((h.reason for h in (_get_global, _AutocastScope, mask_of) if not h), None)

# ---- Layers and their variables


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """A layer's direct sublayers, in the order of its weights."""
    listed = layer.layers if isinstance(layer, keras.Model) else []
    beside = (other for other in layer._layers if not isinstance(other, keras.layers.InputLayer))
    skipped = getattr(layer, "_functional", None)
    return list({id(each): each for each in (*listed, *beside) if each is not skipped}.values())


def children_stamp(layer: keras.Layer) -> tuple[int, ...]:
    """It changes when a layer gets another sublayer, or a Sequential model another graph."""
    graph = functional_of(layer) if isinstance(layer, keras.Sequential) else None
    return *map(id, layer._layers), *[id(graph)] * (graph is not None)


def raw_value(variable: keras.Variable) -> Any:
    """Its value in its own dtype, whatever the layer around computes in."""
    with _AutocastScope(None):
        return variable.value


def stored_variable(layer: keras.Layer, name: str) -> keras.Variable | None:
    """The variable behind an attribute. Behind `kernel` it lacks LoRA's adapters."""
    found = vars(layer).get(name, vars(layer).get(f"_{name}"))
    return (
        found if isinstance(found, keras.Variable) and not isinstance(found, VariableView) else None
    )


def stored_values(variables: Sequence[keras.Variable]) -> list[Any] | None:
    """On PyTorch: what their `value` would be, unless some scope has a say in that."""
    if any(map(_get_global, ("stateless_scope", "autocast_scope", "torch_device"))):
        return None
    return [variable._value for variable in variables]


def is_stateless() -> bool:
    return _get_global("stateless_scope") is not None


def is_unseeded(seed: Any) -> bool:
    return seed is None or getattr(seed, "_initial_seed", 0) is None


def has_its_state(model: keras.Model) -> bool:
    """On JAX, `fit` takes the values out of a model's variables until it ends."""
    return bool(getattr(model, "_jax_state_synced", False))


def autocast_as(operation: Any) -> contextlib.AbstractContextManager[Any]:
    """Inside it, variables are read in the dtype that they have in this layer's own call."""
    if not isinstance(operation, keras.Layer):
        return contextlib.nullcontext()
    dtype = operation.compute_dtype
    if _get_global("autocast_scope") is None:
        is_mixed = dtype != operation.variable_dtype
        return _AutocastScope(dtype) if is_mixed else contextlib.nullcontext()
    return _AutocastScope(dtype if operation.autocast and "float" in dtype else None)


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """A layer's weights without its sublayers', in the order of a `.weights.h5` file."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def attribute_names(layer: keras.Layer) -> dict[int, str]:
    """By `id`, what a layer's code calls its sublayers and variables: "norm", or "blocks.0"."""
    names: dict[int, str] = {}
    for name, value in _attributes(layer).items():
        if isinstance(value, keras.Layer | keras.Variable):
            names.setdefault(id(value), name.lstrip("_"))
        elif isinstance(value, list | tuple | dict) and not name.startswith("_"):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                names.setdefault(id(item), f"{name}.{key}")
    return names


def build_shapes(layer: keras.Layer) -> dict[str, Any]:
    return dict(layer._build_shapes_dict or {})


def could_train(layer: keras.Layer) -> list[keras.Variable]:
    """A layer's own weights that train unless they are frozen."""
    return list(layer._trainable_variables)


def trained_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return list(optimizer._trainable_variables)


def wrap_optimizer_build(wrapper: Callable[..., None]) -> None:
    """Every optimizer's `build` goes through that of Keras's base class, as a rule at its start."""
    base = next(kind for kind in reversed(keras.Optimizer.__mro__) if "build" in vars(kind))
    build = base.build

    @functools.wraps(build)
    def wrapped(self: keras.Optimizer, variables: Any) -> None:
        wrapper(lambda: build(self, variables), self, variables)

    base.build = wrapped


def after_each_new_variable(optimizer: keras.Optimizer, notify: Callable[[], bool]) -> None:
    """Until `notify` returns True."""
    tracker = optimizer._tracker

    def add_to_store(*arguments: Any) -> None:
        type(tracker).add_to_store(tracker, *arguments)
        if notify():
            del tracker.add_to_store

    tracker.add_to_store = add_to_store


def unbuilt_copy(optimizer: keras.Optimizer) -> keras.Optimizer:
    """One that makes the same variables. A schedule of any kind is replaced by a stock one."""
    kinds: dict[str, type] = {}

    def configurable(original: keras.Optimizer) -> keras.Optimizer:
        kinds[type(original).__name__] = type(original)
        alias = object.__new__(type(original))
        vars(alias).update(vars(original))
        if not isinstance(original._learning_rate, keras.Variable):
            vars(alias)["_learning_rate"] = keras.optimizers.schedules.CosineDecay(1.0, 1)
        if hasattr(original, "inner_optimizer"):
            vars(alias)["inner_optimizer"] = configurable(original.inner_optimizer)
        return alias

    config = configurable(optimizer).get_config()
    with keras.saving.custom_object_scope(kinds):
        return type(optimizer).from_config(config)


MOVING_AVERAGES = "_model_variables_moving_average"  # An optimizer's, with `use_ema`.


def set_untracked(target: Any, **attributes: Any) -> None:
    """Sets attributes that neither Keras, nor a checkpoint, nor PyTorch will track."""
    vars(target).update(attributes)


def forget_calls(layer: keras.Layer) -> None:
    """Keras takes a layer's outputs in any graph to be as many as in the first that called it."""
    layer._inbound_nodes.clear()


def set_reduction_axes(norm: keras.layers.BatchNormalization, rank: int) -> None:
    norm._reduction_axes = tuple(axis for axis in range(rank) if axis != norm.axis % rank)


_SCOPES = ("stateless_scope", "shared_objects/id_to_obj_map", "shared_objects/id_to_config_map")


@contextlib.contextmanager
def outside_scopes() -> Iterator[None]:
    """For making layers and variables of our own, in the middle of whatever Keras is doing.

    Variables get their values at once, even while Keras only infers shapes. And a model's loader
    sees nothing: it knows shared objects by `id`, and would confuse short-lived ones.
    """
    scopes = {name: _get_global(name) for name in _SCOPES}
    for name in scopes:
        _set_global(name, None)
    try:
        yield
    finally:
        for name, scope in scopes.items():
            _set_global(name, scope)


@contextlib.contextmanager
def unborn_variables() -> Iterator[list[keras.Variable]]:
    """Inside a `StatelessScope`: collects the variables that are made, so that none gets memory."""
    waiting, made = _get_global("uninitialized_variables"), list[keras.Variable]()
    _set_global("uninitialized_variables", made)
    try:
        yield made
    finally:
        _set_global("uninitialized_variables", waiting)


class VariableView(keras.Variable):
    """Reads and takes values as a variable does, but keeps none of its own."""

    def __init__(
        self,
        whole: keras.Variable,
        name: str,
        shape: tuple[int, ...],
        read: Callable[[], Any],
        write: Callable[[Any], None],
    ) -> None:
        self.__dict__.update(vars(whole), _name=name, _shape=shape, _ndim=len(shape))
        self.__dict__.update(_whole=whole, _read=read, _write=write, _path=f"{whole.path}/{name}")

    @property
    def value(self) -> Any:
        return self._read()

    @property
    def _value(self) -> Any:
        return self._read()

    @property
    def trainable(self) -> bool:
        return bool(self._whole.trainable)

    def assign(self, value: Any) -> Any:
        self._write(value)
        return self.value


# ---- Calls


def outermost_layer() -> keras.Layer | None:
    """The layer that the current call came in through."""
    return getattr(call_context(), "entry_layer", None)


def training_flag(kwargs: dict[str, Any]) -> Any:
    """What a layer that is called now with these arguments would take `training` to be.

    As in a real call, a value that is given also stands for the calls that follow.
    """
    context = call_context()
    if "training" not in kwargs:
        return getattr(context, "training", None)
    if context is not None:
        context.training = kwargs["training"]
    return kwargs["training"]


def call_context() -> Any:
    """An object that lives as long as the outermost call of a layer, or None outside any."""
    return _get_global("current_call_ctx")


def shows_call_context() -> bool:
    """Whether this release of Keras keeps a call's context where the functions here look."""
    seen = []

    class Probe(keras.Layer):
        def call(self, x: Any, training: Any = None) -> Any:
            seen.append(training_flag({}))
            return x

    Probe(name="probe")(keras.ops.zeros(()), training=True)
    return seen[-1:] == [True]


def accepts(layer: keras.Layer, x: keras.KerasTensor) -> bool:
    """Whether x fits its `input_spec`."""
    try:
        layer._assert_input_compatibility(x)
    except ValueError:
        return False
    return True


def is_rematerialized(operation: Any) -> bool:
    return bool(getattr(operation, "_remat_mode", None))


_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def is_watched(operation: Any) -> bool:
    """Whether PyTorch's hooks, or Keras's calibration, look at this layer's calls."""
    return any(map(vars(operation).get, (*_HOOKS, "_calibration_capture")))


def state_views(layer: keras.Layer) -> list[Collection[Any]]:
    """Live views of a layer's attributes, and of the tables in which PyTorch keeps more of them."""
    tables = (vars(layer).get(name) for name in (*_HOOKS, "_modules"))
    return [dict.values(table) for table in (vars(layer), *tables) if table is not None]


def methods_set_on(layer: keras.Layer) -> list[str]:
    """The methods of its class in whose place somebody has put another on this one layer."""
    methods = set(_methods_of(layer.__class__))
    return [name for name in vars(layer) if name in methods]


@about_a_class
def _methods_of(kind: Any) -> tuple[str, ...]:
    """Keras itself wraps `build` and `quantize` for each layer."""
    names = {name for name, _ in inspect.getmembers(kind, inspect.isfunction)}
    return tuple(names - {"build", "quantize", SET_ATTRIBUTE_HOOK})


def is_more_than_its_call(layer: keras.Layer) -> bool:
    """Whether calling this layer does anything beside what the `call` of its class computes."""
    return bool(
        layer.activity_regularizer
        or is_watched(layer)
        or is_rematerialized(layer)
        or methods_set_on(layer)
        or type(layer).__call__ is not keras.Layer.__call__
    )


def forget_traces(model: keras.Model) -> None:
    """The next `fit`, `evaluate` or `predict` traces its step again."""
    for name in ("train_function", "test_function", "predict_function"):
        if getattr(model, name, None) is not None:
            setattr(model, name, None)


# ---- Graphs

RUN_GRAPH = "_run_through_graph"  # The method of a Functional model that runs its graph.


def nodes(model: keras.Model) -> list[Any]:
    """A Functional model's calls, in the order that it makes them."""
    by_depth = model._nodes_by_depth
    ordered = (node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth])
    return [node for node in ordered if node.operation is not None and not node.is_input]


def call_node(node: Any, values: dict[int, Any], wrap: Any) -> Any:
    """`wrap` is what the model hands to `RUN_GRAPH`, and `values` go by `id(symbolic tensor)`."""
    args, kwargs = node.arguments.fill_in(values)
    return wrap(node.operation)(*args, **kwargs)


def training_flag_of(node: Any, wrap: Any) -> Any:
    """As `training_flag`, for a node that is not called. Older releases pass it in by `wrap`."""

    def probe(**kwargs: Any) -> Any:
        return training_flag(kwargs)

    probe._call_context_args = {"training"}  # type: ignore[attr-defined]
    given = node.arguments.kwargs if node else {}
    return wrap(probe)(**{name: value for name, value in given.items() if name == "training"})


def functional_of(model: keras.Sequential) -> keras.Model | None:
    """The graph that a Sequential model runs. It makes a new one whenever its layers change."""
    return getattr(model, "_functional", None)


def input_layer_of(model: keras.Sequential) -> list[keras.Layer]:
    return [layer for layer in model._layers[:1] if isinstance(layer, keras.layers.InputLayer)]


def inputs_of(model: keras.Model) -> Any:
    return model._inputs_struct


def outputs_of(model: keras.Model) -> Any:
    return model._outputs_struct


# ---- Copies

SET_ATTRIBUTE_HOOK = "_setattr_hook"  # A layer calls this method before it sets any attribute.
TRAINABLE = "_trainable"
# What makes a layer the object that it is, and no copy takes over.
IDENTITY = frozenset({
    "_inbound_nodes", "_outbound_nodes", "build", "call", "inner_loop", RUN_GRAPH,
    SET_ATTRIBUTE_HOOK,
})  # fmt: skip
# What a model gets from being compiled and trained.
_TRAINING_STATE = frozenset({
    "compiled", "optimizer", "loss", "history", "train_function", "test_function",
    "predict_function", "_compile_config", "_compile_loss", "_compile_metrics", "_loss_tracker",
    "_eval_epoch_iterator", "_jit_compile", "_run_eagerly", "steps_per_execution", "_jax_state",
    "_compiled_trainable_state",
})  # fmt: skip
_SETTINGS = frozenset({
    "_dtype_policy", "_input_spec", "_build_shapes_dict", "_auto_config", "_remat_mode",
    "_call_context_args", "_call_has_context_arg",
})  # fmt: skip
_VARIABLE_SETTINGS = (
    "_path",
    "_autocast",
    "_aggregation",
    "_regularizer",
    "_constraint",
    "_overwrite_with_gradient",
)
_STORES = ("trainable_variables", "non_trainable_variables", "seed_generators")


def alias_of(layer: keras.Layer) -> keras.Layer:
    """A layer that shares all of another's state, but has its own place in graphs."""
    alias = layer.__new__(type(layer))
    vars(alias).update({k: v for k, v in vars(layer).items() if k not in IDENTITY})
    vars(alias).update(_inbound_nodes=[], _outbound_nodes=[])
    return alias


def blank_like(layer: keras.Layer) -> keras.Layer:
    """A layer of the same class that has run Keras's constructor alone."""
    blank = layer.__new__(type(layer))
    (keras.Model if isinstance(layer, keras.Model) else keras.Layer).__init__(
        blank, name=layer.name
    )
    return blank


def inherit(
    new: keras.Layer, old: keras.Layer, replace: Callable[[Any], Any], skip: Collection[str] = ()
) -> None:
    """Gives `new` the settings, the state and the users' own attributes of `old`.

    Each passes through `replace`. Whatever Keras has built up in `new`, such as a graph, stays.
    """
    new._tracker.unlock()
    for store in _STORES:
        for item in getattr(old, f"_{store}"):
            new._tracker.add_to_store(store, replace(item))
    trained = _TRAINING_STATE if getattr(old, "compiled", False) else ()
    own = _attributes(new)
    for name, value in _attributes(old).items():
        if name in IDENTITY or name in trained or name in skip or name.startswith("_self_"):
            continue
        if name in _SETTINGS or isinstance(value, bool | int | float | str | None):
            vars(new)[name] = value
        elif name not in own or not (name.startswith("_") or name == "output_names"):
            setattr(new, name, replace(value))
    if not isinstance(new, keras.Sequential | keras.Function):
        new._layers[:] = [replace(layer) for layer in old._layers]
    if old._tracker.locked:
        new._tracker.lock()


def _attributes(layer: keras.Layer) -> dict[str, Any]:
    """PyTorch keeps those that are layers, parameters or buffers in dictionaries of its own."""
    found = dict(vars(layer))
    for store in ("_modules", "_parameters", "_buffers"):
        found |= found.pop(store, {})
    found.pop("_torch_params", None)
    return found


def copy_settings(new: keras.Layer, old: keras.Layer) -> None:
    """Those that a config leaves out."""
    names = (
        TRAINABLE,
        "_remat_mode",
        "_path",
        "_parent_path",
        "_dtype_policy",
        "_supports_masking",
    )
    vars(new).update(
        {name: vars(old)[name] for name in (*names, "supports_jit") if name in vars(old)}
    )


def copy_of_variable(variable: keras.Variable) -> keras.Variable:
    copy = keras.Variable(
        variable.numpy(), dtype=variable.dtype, trainable=variable.trainable, name=variable.name
    )
    vars(copy).update(
        {name: value for name, value in vars(variable).items() if name in _VARIABLE_SETTINGS}
    )
    return copy


def graph_config(base: type) -> Callable[[keras.Model], dict[str, Any]]:
    """A `get_config` that describes a subclass's graph, which `base` would do only for its own."""

    def get_config(model: keras.Model) -> dict[str, Any]:
        plain = alias_of(model)
        object.__setattr__(plain, "__class__", base)
        return dict(plain.get_config())

    return get_config


def track_variable(layer: keras.Layer, variable: keras.Variable, like: keras.Layer) -> None:
    """Into the list that it is in for `like`: a frozen layer's gamma must be able to thaw again."""
    thaws = any(variable is other for other in like._trainable_variables)
    layer._tracker.add_to_store(_STORES[0 if thaws else 1], variable)


# ---- Files


def saved_children(layer: keras.Layer) -> Iterator[tuple[str, keras.Layer | list[keras.Layer]]]:
    """The attributes under which a `.weights.h5` file holds a layer's sublayers."""
    for attribute, value in dict(_walk_saveable(layer)).items():
        if attribute == "_functional":  # A Sequential model's own layers over again.
            continue
        if isinstance(value, keras.Layer):
            yield attribute, value
        elif isinstance(value, list | tuple | dict):
            items = value.values() if isinstance(value, dict) else value
            if layers := [item for item in items if isinstance(item, keras.Layer)]:
                yield attribute, layers


def h5_paths(root: keras.Layer) -> dict[int, str]:
    """The path of `id(layer)` in a `.weights.h5` file of `root`, for each layer under it."""
    paths: dict[int, str] = {}

    def visit(holder: Any, path: str) -> None:
        if id(holder) in paths:
            return
        if isinstance(holder, keras.Layer):
            paths[id(holder)] = path.lstrip("/")
            for attribute, child in _walk_saveable(holder):
                if attribute != "_functional":
                    visit(child, f"{path}/{attribute}")
        elif isinstance(holder, list | tuple | dict):
            seen: collections.Counter[str] = collections.Counter()
            for item in holder.values() if isinstance(holder, dict) else holder:
                if isinstance(item, keras.Layer | list | tuple | dict):
                    nested = not isinstance(item, keras.Layer)
                    name = "container" if nested else snake_case(type(item).__name__)
                    visit(item, f"{path}/{name}{f'_{seen[name]}' if seen[name] else ''}")
                    seen[name] += 1

    visit(root, "")
    return paths


# ---- Attention

ATTEND = "_compute_attention"  # The method between an attention layer's projections.
# Those that have a say in what it computes.
ATTENTION_METHODS = (ATTEND, "_masked_softmax", "_build_attention", "_compute_causal_mask")


class AttentionParts(NamedTuple):
    scale: float
    softmax: keras.Layer
    dropout: keras.Layer
    has_dropout: bool
    returns_scores: bool  # Some of Keras's layers keep this from their call, and pass no argument.


def attention_of(layer: keras.Layer) -> AttentionParts | None:
    """None if this release of Keras keeps them elsewhere."""
    is_grouped = isinstance(layer, keras.layers.GroupQueryAttention)
    scale = getattr(
        layer, "_inverse_sqrt_head_dim" if is_grouped else "_inverse_sqrt_key_dim", None
    )
    softmax, dropout = getattr(layer, "_softmax", None), getattr(layer, "_dropout_layer", None)
    if softmax is None or dropout is None or not isinstance(scale, float):
        return None
    returns_scores = bool(getattr(layer, "_return_attention_scores", False))
    return AttentionParts(scale, softmax, dropout, layer.dropout > 0, returns_scores)


# ---- Training

UPDATE = "_backend_update_step"  # An optimizer's method that changes all the variables.
DECAY = "_apply_weight_decay"  # The one that it calls just before.
# By its name in the kernel, the list that has a slot, for each optimizer.
SLOTS = {
    "sgd": {"first": "momentums"},
    "adam": {"first": "_momentums", "second": "_velocities", "third": "_velocity_hats"},
    "rmsprop": {"first": "_momentums", "second": "_velocities", "third": "_average_gradients"},
}


def index_in(optimizer: keras.Optimizer, variable: keras.Variable) -> int:
    return int(optimizer._get_variable_index(variable))


def decays(optimizer: keras.Optimizer, variable: keras.Variable) -> bool:
    return optimizer.weight_decay is not None and bool(optimizer._use_weight_decay(variable))


def compiled_loss(model: keras.Model) -> Any:
    """What holds the losses that `compile` was given, or None."""
    return getattr(model, "_compile_loss", None)


def losses_in(compiled: Any) -> list[Any]:
    """It has none until it is built."""
    return [each.loss for each in getattr(compiled, "_flat_losses", None) or ()]


_KERAS_FOLDER = os.path.dirname(keras.__file__) + os.sep


@about_a_class
def is_kerases(method: Any) -> bool:
    """A wrapper may have taken over the name and the module of what it wraps, but not the file."""
    code = getattr(getattr(method, "fget", method), "__code__", None)
    return method is None or (code is not None and code.co_filename.startswith(_KERAS_FOLDER))


def cached_logits(probabilities: Any) -> Any:
    """On TensorFlow, the logits that Keras's cross-entropy takes in place of a softmax's result."""
    op = getattr(probabilities, "op", None)
    from_op = op.inputs[0] if op is not None and op.type == "Softmax" else None
    return getattr(probabilities, "_keras_logits", from_op)
