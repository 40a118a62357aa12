"""Whole models. One matcher finds the chains; `accelerate`, `fuse` and `explain` all read it."""
