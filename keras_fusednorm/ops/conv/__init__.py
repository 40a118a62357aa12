"""Dense convolution and its transpose. Users reach it through `accelerate`."""
