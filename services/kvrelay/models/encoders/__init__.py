"""Embedders and rerankers: their weights, their parts, their forward pass and their pooling."""
