"""`kvrelay verify`: answers saved requests again in this process, and compares the replies."""
