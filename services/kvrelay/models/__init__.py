"""The model families, cut into token-wise pieces, and their checkpoint readers."""
