"""The kvrelay command, one module for each subcommand."""
