"""A token's log probabilities, with the bytes that each token stands for."""

from kvrelay.core.job import Logprobs
from kvrelay.output.events import PositionLogprobs, TokenLogprob
from kvrelay.prompt.tokenizer.tokenizer import Tokenizer


def position_of(tokenizer: Tokenizer, token_id: int, logprobs: Logprobs) -> PositionLogprobs:
    chosen, *top = (
        TokenLogprob(each, logprob, tokenizer.token_bytes(each))
        for each, logprob in ((token_id, logprobs.chosen), *logprobs.top)
    )
    return PositionLogprobs(chosen, tuple(top))
