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
    for part in (config, config.get("text_config") or {}):
        ids = part.get("eos_token_id")
        yield from [ids] if isinstance(ids, int) else ids or []
