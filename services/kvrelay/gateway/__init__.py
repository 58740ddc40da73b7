"""The public service: validation, routing and failover. It loads no weights."""
