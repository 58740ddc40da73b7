"""What runs a model's token-wise pieces: eager, exported or executorch."""
