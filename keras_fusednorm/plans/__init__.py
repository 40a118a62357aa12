"""Plans as data: how one is collected, joined into native calls, kept and run."""
