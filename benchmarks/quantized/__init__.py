"""Checks kvrelay against the libraries that write quantized checkpoints."""
