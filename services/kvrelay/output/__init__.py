"""From an answer's tokens to the events that every API sends."""
