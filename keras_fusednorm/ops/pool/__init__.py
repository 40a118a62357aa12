"""Max and average pooling. Users reach it through `accelerate`."""
