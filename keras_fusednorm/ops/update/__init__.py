"""An optimizer's step on all of its variables. Users reach it through `accelerate`."""
