"""OpenAI's API: its request bodies, routes and replies."""
