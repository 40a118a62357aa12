"""`explain`. It calls a model on placeholders, and reads the plans that this makes."""
