"""What is particular to PyTorch: its names, its layouts, and the way out to it."""
