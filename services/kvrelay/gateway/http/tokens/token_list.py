"""The response of /tokenize. It can be a hundred megabytes, so it is written as it is read."""

import asyncio
from array import array
from collections.abc import Callable, Iterator
from functools import cache

from fastapi import Response
from starlette.types import Receive, Scope, Send

from kvrelay.gateway.gateway import Gateway
from kvrelay.gateway.http.errors import json_bytes
from kvrelay.gateway.http.hang_ups import until_hang_up
from kvrelay.gateway.http.tokens.bodies import Tokenizing

_CHUNK_TOKENS = 4096  # few enough not to hold up the streams beside them


class TokenList(Response):
    """Its ids count against the gateway's memory until they are sent."""

    def __init__(self, gateway: Gateway, ids: "array[int]", asked: Tokenizing) -> None:
        super().__init__()
        self._gateway = gateway
        self._ids = ids
        self._with_pieces, self._with_names = asked.with_pieces, asked.with_names

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._gateway.admission.place(len(self._ids) * self._ids.itemsize):
            await until_hang_up(self._send(send), receive)

    async def _send(self, send: Send) -> None:
        headers = [(b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for chunk in self._chunks():
            try:
                async with asyncio.timeout(self._gateway.settings.unread_seconds):
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
            except TimeoutError:
                return
            await asyncio.sleep(0)
        await send({"type": "http.response.body", "body": b""})

    def _chunks(self) -> Iterator[bytes]:
        piece = self._gateway.prompter.tokenizer.token_bytes
        count, context = len(self._ids), self._gateway.context
        yield f'{{"count":{count},"max_model_len":{context},"tokens":['.encode()
        if self._with_pieces:
            yield from self._items(lambda id: {"id": id, "piece": _text_or_bytes(piece(id))})
        else:
            yield from self._items(int)
        if self._with_names:
            yield b'],"token_strs":['
            yield from self._items(lambda id: name_of(piece(id)))
        yield b"]}" if self._with_names else b'],"token_strs":null}'

    def _items(self, item_of: Callable[[int], object]) -> Iterator[bytes]:
        written = cache(lambda id: json_bytes(item_of(id)))
        for at in range(0, len(self._ids), _CHUNK_TOKENS):
            yield b"," * bool(at) + b",".join(map(written, self._ids[at : at + _CHUNK_TOKENS]))


def name_of(piece: bytes) -> str:
    return piece.decode(errors="backslashreplace")


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
