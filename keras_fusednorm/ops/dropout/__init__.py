"""Dropout. Choosing the values is one op, and applying that choice is another."""
