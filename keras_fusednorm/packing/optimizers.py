"""Makes an optimizer that trains a buffer save its slots as the twin's optimizer would.

Keras shows a layer nothing of the optimizer. So once a packed layer exists, `Optimizer.build` is
watched. An optimizer that trains no buffer is left as it is.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import backend
from keras_fusednorm.packing import slots


@functools.cache
def watch() -> None:
    internals.wrap_optimizer_build(_build)


def slots_of(optimizer: keras.Optimizer) -> slots.Slots | None:
    """None if it trains no buffer, or if its slots have no canonical form."""
    find = vars(optimizer).get("_canonical_slots")
    return find() if find else None


def _build(
    build: Callable[[], None], optimizer: keras.Optimizer, variables: Sequence[keras.Variable]
) -> None:
    if not any(hasattr(variable, "buffer_layout") for variable in variables):
        return build()
    trained = list(variables)
    # The miniatures take a moment to make, and only a file needs them.
    find = functools.cache(lambda: slots.canonical(optimizer, trained))
    internals.set_untracked(
        optimizer,
        _canonical_slots=find,
        save_own_variables=functools.partial(_save, optimizer),
        load_own_variables=functools.partial(_load, optimizer),
    )
    with backend.showing_slots(optimizer, trained, find):
        return build()


def _save(optimizer: keras.Optimizer, store: Any) -> None:
    found = slots_of(optimizer)
    if found is None:
        return type(optimizer).save_own_variables(optimizer, store)
    for index, value in enumerate(found.to_canonical(optimizer.variables)):
        store[str(index)] = value


def _load(optimizer: keras.Optimizer, store: Any) -> None:
    """Any other state, such as the flat slots of format v1, is left to the optimizer itself."""
    found, variables = slots_of(optimizer), optimizer.variables
    saved = [store[str(index)] for index in range(len(store.keys()))] if found else []
    if found is None or [tuple(value.shape) for value in saved] != found.shapes(variables):
        return type(optimizer).load_own_variables(optimizer, store)
    values = found.from_canonical(variables, [value[...] for value in saved])
    for variable, value in zip(variables, values):
        variable.assign(value)
