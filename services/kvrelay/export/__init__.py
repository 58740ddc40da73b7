"""Turns a checkpoint into a bundle, and finds the bundles that were made before."""
