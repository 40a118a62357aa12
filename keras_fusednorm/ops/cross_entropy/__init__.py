"""A softmax with its cross-entropy. Users reach it through `accelerate`."""
