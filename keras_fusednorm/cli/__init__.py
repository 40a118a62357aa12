"""The `keras-fusednorm` command."""
