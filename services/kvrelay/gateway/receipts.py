"""Writes the receipt of a reply, and holds a request that carries a receipt to it."""

import hashlib
import re
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from kvrelay.core.errors import shorten
from kvrelay.core.fingerprint import Fingerprint
from kvrelay.core.job import Job, Prompt
from kvrelay.core.receipt import (
    MIXED_NUMERICS,
    SAMPLING_NAMES,
    Receipt,
    ReceiptMismatchError,
    short_digest,
    system_fingerprint,
)
from kvrelay.core.request import Chat, Request
from kvrelay.core.sampling import Sampling
from kvrelay.core.sampling_defaults import in_force
from kvrelay.core.version import VERSION
from kvrelay.prompt.prompter import Prompter

_NAME_CHARACTERS = 100  # the end of a longer one, which is then a path
_ADAPTER_DIGITS = 16
_ALL_TOKENS = 2**32 - 1  # a larger top_k means the same
_DIGESTS = {
    "prompt": "the prompt differs (its text, images, tools or template variables)",
    "options": "an option differs (max_tokens, min_tokens, n, the stops, a penalty or logit_bias)",
    "grammar": "the constraint, a tool's schema, tool_choice or a reasoning option differs",
}


def adapter_id(digest: str) -> str:
    """What a receipt holds of an adapter's digest."""
    return digest[:_ADAPTER_DIGITS]


class ReceiptWriter:
    """Collects the receipt of one reply, whose `requests` differ only in prompt and choice.

    If they carry a receipt, that is `given`. The writer then restores what it can from it, and
    raises ReceiptMismatchError for any other difference.

    The receipt does not depend on the answer, so that a stream can begin with it: of the fields
    that they do not know, the official clients keep only those of a stream's first event.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        name: str,
        fingerprint: Fingerprint,
        adapter: str,
        prompter: Prompter,
        offered_numerics: Callable[[], set[str]],
    ) -> None:
        self._request, self._count = requests[0], len(requests)
        self.given = self._request.receipt
        # A request for no tokens still draws one.
        self._max_tokens = 1 if self._request.max_tokens == 0 else self._request.max_tokens
        self._prompter, self._offered_numerics = prompter, offered_numerics
        self._served: dict[str, Any] = {
            "name": name[-_NAME_CHARACTERS:].encode(errors="replace").decode(),
            "model": fingerprint.digest,
            "quantization": re.split("[:-]", fingerprint.quantization)[0],
            "adapter": adapter_id(adapter),
            "release": VERSION,
            "template": prompter.template_digest,
            "defaults": short_digest(*map(float, in_force(prompter.sampling_defaults).values())),
        }
        self._date = self.given.date if self.given else prompter.date_for(self._request.input)
        self._asked: dict[str, Any] = {}  # the sampling and the digests, once a job is known
        self._prompts: list[str] = []
        self._numerics: set[str] = set()
        self._context = 0

    def fields(self) -> dict[str, str]:
        """What a reply says so far. It has no receipt until its first prompt has been prepared."""
        receipt = self.given
        if receipt is None:
            # Until a worker holds the prompt, it may go to any of them.
            numerics = _only(self._numerics or self._offered_numerics())
            if not self._asked:
                return {"system_fingerprint": self._served_fingerprint(numerics)}
            known = self._served | self._asked
            receipt = Receipt(**known, numerics=numerics, date=self._date, context=self._context)
        return {"system_fingerprint": receipt.system_fingerprint, "receipt": str(receipt)}

    def restored(self, request: Request) -> Request:
        """The request with the sampling that was in force when its receipt was written."""
        if (given := self.given) is None:
            return request
        _refuse(self._other_settings(given))
        ours = _sampling_of(request.sampling)
        theirs = {name: getattr(given, name) for name in SAMPLING_NAMES}
        _refuse(
            f"the request's {name} is {ours[name]}, and the receipt's is {value}"
            for name, value in theirs.items()
            if name not in request.unset and ours[name] not in (None, value)
        )
        return replace(request, sampling=replace(request.sampling, **theirs), unset=frozenset())

    def prompter(self, context: int) -> Prompter:
        """The prompter of this reply: its clock stands still, and its context is as it was."""
        earlier = self.given.context if self.given else 0
        return self._prompter.within(min(context, earlier or context)).at(self._date)

    def add_prompt(self, token_ids: tuple[int, ...]) -> None:
        """Call this for each prompt of a list, before any answer begins."""
        self._prompts.append(_prompt_digest(Prompt(token_ids)))

    def add_job(self, job: Job) -> None:
        """The first job stands for them all. This hashes its prompt, so call it on that thread."""
        if self._asked:
            return
        request, seed = self._request, job.sampling.seed
        options = _options(request, job), self._count, self._prompter.spaces_answers
        # With the seed, so that no table of common prompts can be made, and no two receipts linked.
        digests = {
            "prompt": short_digest(seed, self._prompts or [_prompt_digest(job.prompt)]),
            "options": short_digest(seed, *options),
            "grammar": short_digest(seed, _grammar(request, job)),
        }
        if given := self.given:
            others = [
                why for name, why in _DIGESTS.items() if digests[name] != getattr(given, name)
            ]
            # A raw prompt's template still says which tokens end its answer.
            _refuse(others and [*others, *self._other_template(given)])
        self._asked = _sampling_of(job.sampling) | digests

    def add_limit(self, max_tokens: int, context: int) -> None:
        """Note the context length if it, and not the request, set an answer's `max_tokens`."""
        if self._context or max_tokens != self._max_tokens:
            self._context = context

    def add_numerics(self, numerics: str) -> None:
        """Call this when an answer begins, and again when it ends."""
        if numerics:
            self._numerics.add(numerics)
        if self.given and self._numerics - {self.given.numerics}:
            raise ReceiptMismatchError("a worker of other numerics computed a part of the answer")

    def check_length(self, prompt_tokens: int, generated: int) -> None:
        """For an answer that ended at its limit. A shorter context matters only once reached."""
        given, length = self.given, prompt_tokens + generated
        if given and length == self._context != given.context and generated != self._max_tokens:
            then = given.context or "longer"
            raise ReceiptMismatchError(
                f"the answer has reached the context length, which is {length} here and was {then}"
            )

    def _other_settings(self, given: Receipt) -> list[str]:
        served, offered = self._served, self._offered_numerics()
        if given.model != served["model"]:
            theirs = _model_words(given.name, given.quantization, given.model)
            ours = _model_words(served["name"], served["quantization"], served["model"])
            return [f"its model is {theirs}, and this model is {ours}"]
        others = self._other_template(given) if isinstance(self._request.input, Chat) else []
        if given.adapter != served["adapter"]:
            theirs, ours = (
                shorten(it) if it else "none" for it in (given.adapter, served["adapter"])
            )
            name = shorten(given.name, _NAME_CHARACTERS + 2)
            others.append(f"its adapter is {theirs} (of the model {name}), and here it is {ours}")
        if given.numerics == MIXED_NUMERICS:
            others.append(
                "its numerics are mixed, since unlike workers computed the answer, or one that "
                "failed its self-test"
            )
        elif offered and given.numerics not in offered:
            theirs, *own = (
                shorten(it, _NAME_CHARACTERS) for it in (given.numerics, *sorted(offered))
            )
            others.append(f"its numerics are {theirs}, and here they are {' or '.join(own)}")
        return others

    def _other_template(self, given: Receipt) -> list[str]:
        if given.template == (ours := self._served["template"]):
            return []
        return [f"its chat template is {shorten(given.template)}, and here it is {shorten(ours)}"]

    def _served_fingerprint(self, numerics: str) -> str:
        served = self._served
        return system_fingerprint(
            served["model"], served["adapter"], numerics, served["template"], served["defaults"]
        )


def _refuse(differences: Iterable[str]) -> None:
    if found := "; ".join(differences):
        raise ReceiptMismatchError(found)


def _only(numerics: set[str]) -> str:
    return next(iter(numerics)) if len(numerics) == 1 else MIXED_NUMERICS


def _model_words(name: str, quantization: str, fingerprint: str) -> str:
    name = shorten(name, _NAME_CHARACTERS + 2)
    return f"{name} ({shorten(quantization, 20)}, fingerprint {shorten(fingerprint, 20)})"


def _sampling_of(sampling: Sampling) -> dict[str, Any]:
    values = {name: getattr(sampling, name) for name in SAMPLING_NAMES}
    floats = {name: float(values[name]) for name in values.keys() - {"seed", "top_k"}}
    return values | floats | {"top_k": min(sampling.top_k, _ALL_TOKENS)}


def _prompt_digest(prompt: Prompt) -> str:
    digest = hashlib.sha256(struct.pack(f"<{len(prompt)}I", *prompt.token_ids))
    for image in prompt.images:
        digest.update(image.digest)
    return digest.hexdigest()


# The two lists below name each field, so that a new field of a job changes no stored receipt.


def _options(request: Request, job: Job) -> list[object]:
    sampling = job.sampling
    return [
        *(request.max_tokens, request.stop, sorted(job.stop_token_ids), sampling.min_tokens),
        *(float(sampling.presence_penalty), float(sampling.frequency_penalty)),
        *(sampling.penalty_window, sampling.choice_index),
        sorted((token, float(bias)) for token, bias in sampling.logit_bias.items()),
    ]


def _grammar(request: Request, job: Job) -> list[object]:
    """The job's tools are those that were compiled, which under load can have simpler schemas."""
    constraint, thought, calls = job.constraint, job.structure.thought, job.structure.calls
    tools = [(tool.name, tool.parameters) for tool in calls.tools] if calls else []
    return [
        constraint and (constraint.kind, constraint.values),
        thought and (thought.opening, thought.begun, thought.ended, thought.budget),
        calls and (calls.format, calls.required, calls.parallel, tools),
        request.inline_reasoning,
    ]
