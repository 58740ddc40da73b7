"""Builds JSON bodies, and reads them as the routes do."""

import json

from kvrelay.gateway.http.openai.chat import ChatBody
from kvrelay.gateway.http.openai.completions import CompletionBody
from kvrelay.gateway.http.responses.body import ResponseBody

HELLO = [{"role": "user", "content": "hi"}]


def chat(**fields):
    return ChatBody.from_json(json.dumps({"messages": HELLO, **fields}).encode()).requests()


def completion(**fields):
    return CompletionBody.from_json(json.dumps(fields).encode()).requests()


def response(**fields):
    return [ResponseBody.from_json(json.dumps({"input": "hi", **fields}).encode()).parsed().request]


def saying(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def picture(url, **more):
    return {"type": "image_url", "image_url": {"url": url, **more}}
