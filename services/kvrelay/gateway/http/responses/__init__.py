"""OpenAI's Responses API: its body, items, tools, events, stored responses and routes."""
