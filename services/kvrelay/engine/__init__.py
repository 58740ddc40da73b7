"""Schedules sequences and computes their tokens. It knows nothing of gRPC or of text."""
