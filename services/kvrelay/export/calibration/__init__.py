"""Rounds a decoder to four bits, a layer at a time, by what its layers see of a sample text."""
