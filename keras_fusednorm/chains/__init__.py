"""`accelerate` and `explain`. Layers hand on pending values, and each class of layer has a rule."""
