"""The public gRPC API: a translation to and from the gateway's request path."""
