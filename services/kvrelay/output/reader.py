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
        # A constraint has counted any leading space, so it stays.
        continues = not isinstance(request.input, Chat) or request.constraint is not None
        self._text = TextStream(
            prompter.tokenizer, request.stop, continues=continues, spaced=prompter.spaces_answers
        )

    def read(self, token: Token) -> Delta:
        text = self._text.push(token.id)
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
