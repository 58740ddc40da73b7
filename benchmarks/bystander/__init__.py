"""What one caller's costly input does to another caller."""
