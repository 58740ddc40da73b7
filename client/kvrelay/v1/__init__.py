"""Stubs generated from protos/ by `make stubs`."""
