"""OpenAI's Responses API, without stored responses: its body, items, events and routes."""
