"""From messages and images to tokens and pixels, and from tokens back to text."""
