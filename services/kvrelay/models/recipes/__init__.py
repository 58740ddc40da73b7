"""Ways to rewrite a decoder as pieces that compute the same, and stay accurate in int8."""
