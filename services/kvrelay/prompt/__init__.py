"""From messages and images to tokens and pixels."""
