"""The exceptions and warnings that this package adds to the usual ones."""


class EngineUnavailableError(RuntimeError):
    """The engine that was asked for by name cannot run this call."""

    ag_pass_through = True  # Or AutoGraph would raise a StagingError in its place.


class CheckpointError(ValueError):
    """A file is unreadable or does not fit the model, or there is a doubt. Nothing was changed."""


class LoadWarning(UserWarning):
    """The weights were loaded, but something else in the file was not."""


class OptimizerStateWarning(LoadWarning):
    """A file holds optimizer state that could not be carried over."""


class SlowEngineWarning(UserWarning):
    """The native kernels are missing, so a slower engine runs."""
