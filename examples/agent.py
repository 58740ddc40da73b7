"""An agent's loop over gRPC: ask, run the calls that come back, and ask again with their results.

Usage: kvrelay serve ibm-granite/granite-4.0-350m
       python examples/agent.py [HOST:PORT]
"""

import json
import sys

from kvrelay.client import Client, ClientError, Message, Tool

QUESTION = "How many lamps are in stock, and what does a lamp cost?"
MAX_TURNS = 6
SHOP = {"lamp": {"stock": 17, "price": 45}, "chair": {"stock": 4, "price": 120}}

# The server holds every call to this schema, so the functions need not check their arguments.
ITEM = {
    "type": "object",
    "properties": {"item": {"type": "string", "enum": list(SHOP)}},
    "required": ["item"],
    "additionalProperties": False,
}
TOOLS = [
    Tool("get_stock", "Get how many of an item are in stock.", ITEM),
    Tool("get_price", "Get the price of an item.", ITEM),
]
FUNCTIONS = {
    "get_stock": lambda item: {"item": item, "in_stock": SHOP[item]["stock"]},
    "get_price": lambda item: {"item": item, "price_in_dollars": SHOP[item]["price"]},
}


def solve(client: Client, question: str) -> str:
    history = [Message("user", question)]
    for _ in range(MAX_TURNS):
        answer = client.generate(history, tools=TOOLS, temperature=0, max_tokens=256)
        if answer.finish_reason == "length":
            sys.exit("agent: the answer was cut short")
        if not answer.tool_calls:
            return answer.text
        history.append(answer.message)
        for call in answer.tool_calls:
            result = json.dumps(FUNCTIONS[call.name](**call.input))
            print(f"{call.name}({call.arguments}) = {result}")
            history.append(Message.result(call, result))
    sys.exit(f"agent: no answer after {MAX_TURNS} turns")


if __name__ == "__main__":
    try:
        with Client(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051") as client:
            print(solve(client, QUESTION))
    except ClientError as error:
        sys.exit(f"agent: {error}")
