"""The measurements. Each takes the arena, and returns its lines of the table."""
