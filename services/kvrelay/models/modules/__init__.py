"""What each kind of piece computes. It keeps to what XNNPACK runs in a single delegate call."""
