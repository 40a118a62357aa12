"""Reaches another project's private names, so that losing one costs only what needs it."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NoReturn


class Missing:
    """Stands for a private name that is gone. It is false, and raises if it is used."""

    def __init__(self, name: str, feature: str) -> None:
        self.reason = (
            f"{feature} needs `{name}`, which this release of {name.partition('.')[0]} does not "
            "have. Upgrade keras_fusednorm, or go back to an earlier release of that package"
        )

    def __bool__(self) -> bool:
        return False

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"{self.reason}.")


def private(module: str, name: str, feature: str) -> Any:
    """The attribute `name` of `module`, or a `Missing` that names `feature`."""
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return Missing(f"{module}.{name}", feature)


def about_a_class(function: Callable[..., Any]) -> Any:
    """For a function of a class or a method: it is cached, and `torch.compile` skips it."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return functools.lru_cache(maxsize=1024)(function)
