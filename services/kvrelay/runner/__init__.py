"""The engine and the runners built on it. Nothing here knows of gRPC."""
