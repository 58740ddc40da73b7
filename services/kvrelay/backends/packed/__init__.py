"""Pieces whose weights have four or eight bits, and kvrelay's own kernels that run them."""
