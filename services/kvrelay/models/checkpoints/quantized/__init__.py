"""Reads checkpoints that another tool has quantized, as floats."""
