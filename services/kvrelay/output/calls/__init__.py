"""Reads tool calls as they are written. A grammar has held the text to its format."""
