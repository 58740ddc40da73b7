"""What the prefill and decode workers share. It loads the engine, so no gateway imports it."""
