"""What one call of `generate` is asked to do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

from kvrelay.core.errors import InvalidRequestError, shorten
from kvrelay.core.request import Chat, Request
from kvrelay.core.sampling import DEFAULTABLE, Constraint, Sampling, SamplingOptions, int_if_whole

_SAMPLING = [each.name for each in fields(SamplingOptions)]
_TEMPERATURE = 0.8  # ExecuTorch's default


@dataclass(kw_only=True, slots=True)
class GenerationConfig(SamplingOptions):
    """`num_bos` and `num_eos` are added around this call's inputs; None is the model's habit.

    `echo` sends the inputs' text to the token callback before the answer. A `warming` call makes
    no callbacks and leaves the position where it was. The sampling options are a cluster's:
    those that are None take the model's defaults, where it has any.
    """

    echo: bool = True
    max_new_tokens: int | None = None
    seq_len: int | None = None
    temperature: float | None = None  # type: ignore[assignment]
    top_k: int | None = None  # type: ignore[assignment]
    top_p: float | None = None  # type: ignore[assignment]
    min_p: float | None = None  # type: ignore[assignment]
    repetition_penalty: float | None = None  # type: ignore[assignment]
    num_bos: int | None = None
    num_eos: int | None = None
    ignore_eos: bool = False
    warming: bool = False

    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    logprobs: int | None = None
    constraint: Constraint | None = None
    prediction: str | None = None

    @classmethod
    def of(cls, request: Request, defaults: Mapping[str, float]) -> "GenerationConfig":
        """The settings with which a cluster that has these `defaults` would answer `request`."""
        sampling = {name: getattr(request.sampling, name) for name in _SAMPLING}
        sampling |= {name: defaults[name] for name in request.unset & defaults.keys()}
        return cls(
            echo=False,
            max_new_tokens=request.max_tokens,
            ignore_eos=request.ignore_eos,
            stop=request.stop,
            stop_token_ids=request.stop_token_ids,
            logprobs=request.logprobs,
            constraint=request.constraint,
            prediction=request.prediction,
            **sampling,
        )

    def request(self, input: Chat | tuple[int, ...], max_tokens: int) -> Request:
        unset = frozenset(name for name in DEFAULTABLE if getattr(self, name) is None)
        given = {name: getattr(self, name) for name in _SAMPLING if name not in unset}
        return Request(
            input,
            Sampling(**{"temperature": _TEMPERATURE, **given}),
            max_tokens=max_tokens,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
            ignore_eos=self.ignore_eos,
            logprobs=int_if_whole(self.logprobs),
            constraint=self.constraint,
            stop_token_ids=tuple(map(int_if_whole, self.stop_token_ids)),
            unset=unset,
            inline_reasoning=True,
            prediction=self.prediction or "",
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
            bound = f"the context of {context}" if limit == context else f"seq_len {limit}"
            raise InvalidRequestError(
                f"the prompt has {occupied} tokens, which leaves no room for an answer in {bound}"
            )
        return min(limit - occupied, self.max_new_tokens or limit)
