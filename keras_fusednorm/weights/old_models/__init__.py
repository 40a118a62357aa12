"""Rebuilds the models of Keras 1 and Keras 2 from their configs, out of stock Keras 3 layers."""
