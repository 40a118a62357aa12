"""Looks for ways in which a model differs from the saved one, though every weight fits."""
