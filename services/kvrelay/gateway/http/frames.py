"""Server-sent events, as they go on the wire."""

import json

from kvrelay.gateway.http.json_text import Json


def frame(data: Json | str) -> str:
    # ASCII, because some clients split lines at U+2028 and its like.
    text = data if isinstance(data, str) else json.dumps(data, separators=(",", ":"))
    return f"data: {text}\n\n"


def named_frame(event: Json) -> str:
    return f"event: {event['type']}\n{frame(event)}"
