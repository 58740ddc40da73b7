"""Embedders and rerankers: their weights, their parts and their forward pass."""
