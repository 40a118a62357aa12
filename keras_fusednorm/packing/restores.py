"""Lets a layer object to a `tf.train.Checkpoint.restore` that would go wrong in silence."""

from keras_fusednorm.backend import backend


class GuardsRestores:
    """A layer that has TensorFlow's back end check any restore that reaches it."""

    def _checkpoint_adapter(self, path: str) -> None:
        """TensorFlow asks this of each object that it restores, before it sets any value."""
        backend.guard_restore()
