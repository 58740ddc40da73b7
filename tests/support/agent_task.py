"""A task that takes two tools, one after the other, and a cluster of a real model to do it."""

import json

MODEL = "ibm-granite/granite-4.0-350m"
SYSTEM = "Use the tools to answer. Call one tool at a time."
QUESTION = "What is the weather where Alice lives?"
# As OpenAI's API has a function.
FUNCTIONS = [
    {
        "name": "find_city",
        "description": "Find the city that a person lives in.",
        "parameters": {
            "type": "object",
            "properties": {"person": {"type": "string", "description": "The person's name."}},
            "required": ["person"],
        },
    },
    {
        "name": "get_weather",
        "description": "Get the current weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "The city's name."}},
            "required": ["city"],
        },
    },
]
MAX_TURNS = 6


class Task:
    """Runs the tools. The city is not in the question, so only a result can give it."""

    def __init__(self):
        self.calls = []

    def run(self, name, arguments):
        """`arguments` are a dict or its JSON text."""
        arguments = json.loads(arguments) if isinstance(arguments, str) else dict(arguments)
        self.calls.append((name, arguments))
        if name == "find_city":
            return json.dumps({"person": arguments["person"], "city": "Lisbon"})
        return json.dumps({"city": arguments["city"], "celsius": 23, "sky": "sunny"})

    def check(self, final_text):
        assert self.calls == [
            ("find_city", {"person": "Alice"}),
            ("get_weather", {"city": "Lisbon"}),
        ]
        assert "23" in final_text
