"""Turns a checkpoint into a bundle. Imported only when one must be made."""
