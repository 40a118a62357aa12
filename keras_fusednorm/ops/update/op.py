"""The op. csrc/kernels/update.inc names its tensors."""

import dataclasses
from collections.abc import Callable, Mapping

import keras

from keras_fusednorm import engines
from keras_fusednorm.backend import Tensor, Tensors, backend
from keras_fusednorm.engines.base import Op
from keras_fusednorm.ops.update import formulas, kernel


@dataclasses.dataclass(frozen=True)
class Update(Op):
    kernel, formulas, name, derived, splits = kernel, formulas, "optimizer", False, False

    kind: str
    momentum: float = 0.0  # Adam's beta_1.
    decay: float = 0.0  # Adam's beta_2, or RMSprop's rho.
    epsilon: float = 0.0
    nesterov: bool = False
    weight_decays: tuple[float, ...] = ()  # One for each variable.

    def apply(
        self, state: Mapping[str, keras.Variable], given: Tensors, by_stock: Callable[[], None]
    ) -> None:
        """Changes the variables. `by_stock` does the same where the kernel turns out not to run."""
        if backend.writes_variables:
            return backend.update_variables(state, given, kernel.settings_of(self), by_stock)
        names, wanted = (*state, *given), tuple(state)

        def by(engine: engines.Engine) -> Callable[..., list[Tensor]]:
            def run(*tensors: Tensor) -> list[Tensor]:
                results = engine.forward(self, dict(zip(names, tensors)), wanted)
                return [results[name] for name in wanted]

            return run

        inputs = [*(variable.value for variable in state.values()), *given.values()]
        results = backend.shortcut(by(engines.NATIVE), by(engines.PLAIN), inputs)
        for variable, value in zip(state.values(), results):
            variable.assign(value)
