"""The OpenAI-compatible HTTP API: a translation to and from the gateway's request path."""
