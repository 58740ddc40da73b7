"""Finds the tokens that end an answer, where generation_config.json leaves some out."""

from collections.abc import Iterator, Mapping
from typing import Any

from kvrelay.prompt.chat.template import ChatTemplate
from kvrelay.prompt.folder import ChatSettings
from kvrelay.prompt.tokenizer.tokenizer import Tokenizer


def turn_ends(
    tokenizer: Tokenizer, config: Mapping[str, Any], chat: ChatSettings | None
) -> list[int]:
    """The EOS tokens of config.json, and the token with which the template closes an answer."""
    ends = list(_configured(config))
    if chat:
        closing = ChatTemplate(chat, specials=tokenizer.specials).after_an_answer()
        ends += [piece for piece in list(tokenizer.split(closing))[:1] if isinstance(piece, int)]
    # A config may hold its class's default id, which in this vocabulary is a piece of text.
    return [token_id for token_id in ends if token_id in tokenizer.specials.values()]


def _configured(config: Mapping[str, Any]) -> Iterator[int]:
    yield from _listed(config.get("eos_token_id"))
    # A vision model's text config can still name its base model's EOS, which it now pads with.
    text = config.get("text_config") or {}
    yield from (id for id in _listed(text.get("eos_token_id")) if id != text.get("pad_token_id"))


def _listed(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []
