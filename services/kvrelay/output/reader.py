"""Reads one answer: its tokens in, its deltas and the reason why it ended out."""

from kvrelay.core.job import FinishReason, Logprobs, Token
from kvrelay.core.request import Chat, Request
from kvrelay.output.events import Delta, PositionLogprobs, TokenLogprob
from kvrelay.output.text_stream import TextStream
from kvrelay.prompt.prompter import Prompter


class AnswerReader:
    """A function of the tokens alone, so an answer reads the same on whatever path it came.

    `finish_reason` is None until the answer ends. A stop string can end it before the engine does.
    """

    def __init__(self, prompter: Prompter, request: Request) -> None:
        self.finish_reason: FinishReason | None = None
        self._tokenizer = prompter.tokenizer
        self._stop_ids = frozenset(request.stop_token_ids)
        new_turn = isinstance(request.input, Chat) and not request.input.continue_final_message
        self._text = TextStream(
            prompter.tokenizer,
            request.stop,
            # A constraint has counted any leading space, so it stays.
            continues=not new_turn or request.constraint is not None,
            spaced=prompter.spaces_answers,
            min_tokens=request.sampling.min_tokens,
        )

    def read(self, token: Token) -> Delta:
        # Like a stop string, a stop token is no part of the text.
        text = "" if token.id in self._stop_ids else self._text.push(token.id)
        self.finish_reason = FinishReason.STOP if self._text.stopped else token.finish_reason
        if token.finish_reason:
            text += self.flush()
        logprobs = (self._position(token.id, token.logprobs),) if token.logprobs else ()
        return Delta(text, (token.id,), logprobs)

    def flush(self) -> str:
        """The text that was held back. Only an answer that is cut short has any left."""
        text = self._text.finish()
        if self._text.stopped:
            self.finish_reason = FinishReason.STOP
        return text

    def _position(self, token_id: int, logprobs: Logprobs) -> PositionLogprobs:
        chosen, *top = (
            TokenLogprob(each, logprob, self._tokenizer.token_bytes(each))
            for each, logprob in ((token_id, logprobs.chosen), *logprobs.top)
        )
        return PositionLogprobs(chosen, tuple(top))
