"""`fuse`, `unfuse` and `fold`: the calls that return a new model."""
