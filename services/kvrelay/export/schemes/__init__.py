"""How weights are rounded and stored: one file for each scheme."""
