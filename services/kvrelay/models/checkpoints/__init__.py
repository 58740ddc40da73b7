"""Reads a model's source weights."""
