"""What one call of `generate` is asked to do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields

from kvrelay.core.errors import InvalidRequestError, shorten
from kvrelay.core.request import Chat, Request
from kvrelay.core.sampling import Constraint, Sampling

_SAMPLING = [each.name for each in fields(Sampling) if each.name != "choice_index"]


@dataclass(kw_only=True, slots=True)
class GenerationConfig:
    """`num_bos` and `num_eos` are added around this call's inputs; None is the model's habit.

    `echo` sends the inputs' text to the token callback before the answer. A `warming` call makes
    no callbacks and leaves the position where it was. A `temperature` of 0 is greedy.
    """

    echo: bool = True
    max_new_tokens: int | None = None
    seq_len: int | None = None
    temperature: float = 0.8
    num_bos: int | None = None
    num_eos: int | None = None
    ignore_eos: bool = False
    warming: bool = False

    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: str | Sequence[str] = ()
    logprobs: int | None = None
    constraint: Constraint | None = None

    @classmethod
    def of(cls, request: Request) -> "GenerationConfig":
        """The settings with which a cluster would answer `request`."""
        return cls(
            echo=False,
            max_new_tokens=request.max_tokens,
            ignore_eos=request.ignore_eos,
            stop=request.stop,
            logprobs=request.logprobs,
            constraint=request.constraint,
            **{name: getattr(request.sampling, name) for name in _SAMPLING},
        )

    def request(self, input: Chat | tuple[int, ...], max_tokens: int) -> Request:
        return Request(
            input,
            Sampling(**{name: getattr(self, name) for name in _SAMPLING}),
            max_tokens=max_tokens,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
            ignore_eos=self.ignore_eos,
            logprobs=self.logprobs,
            constraint=self.constraint,
        )

    def resolve_max_new_tokens(self, context: int, occupied: int) -> int:
        """How many tokens may be generated. It is an error if none may."""
        for name, value in ("max_new_tokens", self.max_new_tokens), ("seq_len", self.seq_len):
            if value is not None and value < 1:
                raise InvalidRequestError(
                    f"{name} must be at least 1, or None for no limit, not {shorten(value)}"
                )
        limit = min(context, self.seq_len or context)
        if occupied >= limit:
            bound = f"the model's context of {context}" if limit == context else f"seq_len {limit}"
            raise InvalidRequestError(
                f"the prompt has {occupied} tokens, which leaves no room for an answer in {bound}"
            )
        return min(limit - occupied, self.max_new_tokens or limit)
