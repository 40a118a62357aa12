"""The exceptions and warnings that this package adds to the usual ones."""


class EngineUnavailableError(RuntimeError):
    """The engine that was asked for by name cannot run this call."""

    ag_pass_through = True  # Or AutoGraph would raise a StagingError in its place.


class CheckpointError(ValueError):
    """A file is unreadable, or does not fit the model. Nothing was changed."""


class LoadWarning(UserWarning):
    """Weights were loaded, but on a guess, or into a model that may compute something else."""


class OptimizerStateWarning(UserWarning):
    """A file holds optimizer state that could not be carried over."""


class SlowEngineWarning(UserWarning):
    """The native kernels are missing, so a slower engine runs."""
