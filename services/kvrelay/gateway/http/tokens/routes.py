"""/tokenize, /detokenize and /tokenizer_info. A response has the fields of both dialects."""

from array import array
from functools import partial

from fastapi import FastAPI, Request, Response

from kvrelay.core.request import Chat
from kvrelay.gateway import raw_tokens
from kvrelay.gateway.gateway import Gateway
from kvrelay.gateway.http.bodies import Bodies
from kvrelay.gateway.http.errors import json_bytes, json_response
from kvrelay.gateway.http.hang_ups import until_hang_up
from kvrelay.gateway.http.pdfs import Pdfs
from kvrelay.gateway.http.tokens.bodies import DetokenizeBody, TokenizeBody, Tokenizing
from kvrelay.gateway.http.tokens.token_list import TokenList, name_of
from kvrelay.prompt.prompter import Prompter

# Tokens that can be written without holding up the streams beside them.
_QUICK_TOKENS = 4096


class TokenRoutes:
    def __init__(self, gateway: Gateway, bodies: Bodies, pdfs: Pdfs) -> None:
        self._gateway = gateway
        self._bodies = bodies
        self._pdfs = pdfs

    def add_to(self, app: FastAPI) -> None:
        app.post("/tokenize")(self.tokenize)
        app.post("/detokenize")(self.detokenize)
        app.get("/tokenizer_info")(self.tokenizer_info)

    async def tokenize(self, request: Request) -> Response:
        asked = await self._bodies.read(request, _parse_tokenize)
        if isinstance(asked.input, Chat):
            asked = asked._replace(input=await self._pdfs.read(asked.input, request.receive))
        work = self._gateway.work_on(
            asked.input, partial(_tokenized, self._gateway.prompter, asked, self._gateway.tenant)
        )
        return TokenList(self._gateway, await until_hang_up(work, request.receive), asked)

    async def detokenize(self, request: Request) -> Response:
        token_ids, skip_special = await self._bodies.read(request, _parse_detokenize)
        work = partial(_detokenized, self._gateway.prompter, token_ids, skip_special)
        body = await self._gateway.work_on(token_ids, work)
        return Response(body, media_type="application/json")

    async def tokenizer_info(self) -> Response:
        """lm-evaluation-harness uses a server's tokenizer only if this names its EOS."""
        tokenizer = self._gateway.prompter.tokenizer
        ends = {"bos_token": tokenizer.bos_id, "eos_token": next(iter(tokenizer.eos_ids), None)}
        return json_response(
            {
                name: None if token_id is None else name_of(tokenizer.token_bytes(token_id))
                for name, token_id in ends.items()
            }
        )


def _parse_tokenize(raw: bytearray) -> Tokenizing:
    return TokenizeBody.from_json(raw).tokenizing()


def _parse_detokenize(raw: bytearray) -> tuple[tuple[int, ...], bool]:
    body = DetokenizeBody.from_json(raw)
    return tuple(body.tokens), body.skip_special_tokens


def _tokenized(prompter: Prompter, asked: Tokenizing, tenant: str) -> "array[int]":
    if isinstance(asked.input, Chat):
        return array("I", prompter.prompt(asked.input, any_length=True, tenant=tenant).token_ids)
    flags = {"add_special": asked.add_special, "parse_special": asked.parse_special}
    return array("I", raw_tokens.encode(prompter, asked.input, **flags))


def _detokenized(prompter: Prompter, token_ids: tuple[int, ...], skip_special: bool) -> bytes:
    text = raw_tokens.decode(prompter, token_ids, skip_special=skip_special)
    return json_bytes({"prompt": text, "content": text}, yielding=len(token_ids) > _QUICK_TOKENS)
