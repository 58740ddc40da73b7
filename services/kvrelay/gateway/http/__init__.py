"""The HTTP APIs: what they share, and a folder for each."""
