"""Reads a model as sentence-transformers would: its modules, and how it turns texts into tokens."""
