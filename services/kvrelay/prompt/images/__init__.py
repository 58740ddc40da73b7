"""From image files to the tiles that a vision tower takes."""
