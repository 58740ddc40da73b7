"""What vision towers are built from."""
