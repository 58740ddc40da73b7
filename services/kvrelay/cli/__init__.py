"""The kvrelay command."""
