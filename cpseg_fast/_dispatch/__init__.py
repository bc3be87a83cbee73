"""Backend selection, op registration and every private torch call."""
