"""Batch norm and group norm. The first is the second on one sample, with a channel per group."""
