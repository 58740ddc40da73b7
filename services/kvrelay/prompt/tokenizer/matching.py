"""Whether two models mean the same by each token id."""

from kvrelay.core.bundle import Bundle
from kvrelay.core.errors import ModelError, shorten
from kvrelay.prompt.tokenizer.tokenizer import Tokenizer


def require_same_tokens(target: Bundle, draft: Bundle) -> None:
    """Raises ModelError unless the ids of text that both models have spell the same bytes.

    Templates, padding rows and the names of special tokens vary within a family, and do no harm.
    """
    if draft.fingerprint.tokenizer == target.fingerprint.tokenizer:
        return
    ours, theirs = Tokenizer.load(target.prompt_folder), Tokenizer.load(draft.prompt_folder)
    for token in range(min(target.config.text.vocab_size, draft.config.text.vocab_size)):
        our, their = ours.token_bytes(token), theirs.token_bytes(token)
        is_text = not (ours.is_special(token) or theirs.is_special(token))
        if is_text and our and their and our != their:
            raise ModelError(
                f"the draft model {draft.model} has another tokenizer than {target.model}: token "
                f"{token} is {_shown(their)}, not {_shown(our)}; choose a smaller model of the "
                "same family"
            )


def _shown(data: bytes) -> str:
    return shorten(data.decode(errors="replace"))
