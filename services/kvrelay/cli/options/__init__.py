"""The flags that several commands share, and the files that they name."""
