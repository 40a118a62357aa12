"""The gates of a convolutional LSTM's step. Users reach it through `accelerate`."""
