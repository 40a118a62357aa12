"""What `accelerate` does to the rest of a training step: the optimizer and the loss."""
