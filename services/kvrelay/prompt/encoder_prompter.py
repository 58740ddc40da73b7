"""Checks a request to embed or rerank, and turns it into token sequences. It loads no torch."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, takewhile
from pathlib import Path

import numpy as np

from kvrelay.core import limits
from kvrelay.core.config import ModelConfig
from kvrelay.core.encoder_config import Task
from kvrelay.core.encoding import EmbedRequest, RerankRequest, Sequences, Vectors, normalized
from kvrelay.core.errors import BundleError, ComputeError, InvalidRequestError, one_line, shorten
from kvrelay.core.executor import stop_if_abandoned
from kvrelay.core.validation import check_limit, check_text
from kvrelay.prompt.layouts import TOKENIZER_FILE, Layout, Layouts
from kvrelay.tokenizer.slices import SLICE, encode_in_slices

Ids = Sequence[int]

_LONGEST_SLICE = 4 * SLICE  # the library takes hundreds of bytes for each token of a call
# Of a text that will be cut, only so much is tokenized at first. The last tokens of a part can
# differ from those of the whole, but never this many.
_SPARE_TOKENS, _CHARACTERS_PER_TOKEN = 128, 6
_ASCII_IDS = 94  # in OpenAI's tokenizers, the ids below this are ordinary characters
_SEND_TEXT = (
    "so they may be another tokenizer's. Send text instead: in LangChain, give OpenAIEmbeddings "
    "check_embedding_ctx_length=False"
)


@dataclass(frozen=True)
class Prepared:
    """`truncated` has the index of each text that was cut."""

    sequences: Sequences
    truncated: list[int]

    @property
    def prompt_tokens(self) -> int:
        return len(self.sequences.tokens)


class EncoderPrompter:
    """Safe to share between threads."""

    def __init__(self, config: ModelConfig, prompt_folder: Path) -> None:
        from tokenizers import Tokenizer

        assert config.encoder is not None
        self.config, self.context = config.encoder, config.text.context
        self.vocab_size = config.text.vocab_size
        self._layouts = Layouts.read(prompt_folder)
        texts = {sum(bool(run.text) for run in it.runs) for it in self._layouts.by_prompt.values()}
        if not texts or not texts <= ({1} if config.task is Task.EMBED else {1, 2}):
            raise BundleError(f"the layouts in {prompt_folder} do not have a place for each text")
        try:
            self._tokenizer = Tokenizer.from_file(str(prompt_folder / TOKENIZER_FILE))
        except Exception as error:  # tokenizers raises nothing narrower
            raise BundleError(
                f"{prompt_folder / TOKENIZER_FILE} cannot be read: {one_line(error)}"
            ) from error
        self._tokenizer.encode_special_tokens = True  # that is, as text

    def prepare(self, request: EmbedRequest | RerankRequest) -> Prepared:
        self.config.task.require(request.task)
        request.check()
        if (most := request.max_tokens or self.context) > self.context:
            raise InvalidRequestError(
                f"truncate_prompt_tokens is {most}, and the model takes {self.context}; "
                "give -1 for that"
            )
        if isinstance(request, RerankRequest):
            return self._pairs(request, most)
        if (request.dimensions or 0) > self.config.dimensions:
            raise InvalidRequestError(
                f"dimensions is {request.dimensions}, and the model gives {self.config.dimensions}"
            )
        layout = self._layout(request.input_type)
        if request.token_ids:
            return self._given_ids(request, most)
        builder = _Builder(layout, most, request, self._layouts.cuts_start)
        return builder.build(self._text_runs(layout, request.texts, "", builder.enough()))

    def tokenize(self, text: str) -> list[int]:
        """A text's ids at any length, with the special tokens that `token_ids` must have."""
        check_text(text, "the text", limits.MAX_PROMPT_CHARACTERS)
        layout = self._layout(None)
        (own,) = next(self._text_runs(layout, [text], "", None))
        runs = (own if "{text}" in run.text else run.ids for run in layout.runs)
        return [*chain(*runs)]

    def finish(self, vectors: Vectors, request: EmbedRequest | RerankRequest) -> Vectors:
        """What the caller gets of the model's results."""
        if not (is_finite := np.isfinite(vectors).all(1)).all():
            raise ComputeError(f"the result for {request.item} {is_finite.argmin()} is not finite")
        vectors = vectors[:, : self.config.dimensions]
        wanted = request.dimensions if isinstance(request, EmbedRequest) else None
        if wanted is None or wanted == self.config.dimensions:
            return vectors
        return normalized(vectors[:, :wanted]) if self.config.normalizes else vectors[:, :wanted]

    def _layout(self, name: str | None) -> Layout:
        layouts = self._layouts.by_prompt
        if (layout := layouts.get(name or "")) is None:
            names = ", ".join(filter(None, layouts))
            raise InvalidRequestError(f"input_type is {shorten(name)}, and this model has {names}")
        return layout

    def _pairs(self, request: RerankRequest, most: int) -> Prepared:
        layout, documents = self._layout(None), request.documents
        if limit := request.max_tokens_per_document:
            documents = [self._shortened(each, limit) for each in documents]
        builder = _Builder(layout, most, request, self._layouts.cuts_start)
        first, *second = (run for run in layout.runs if run.text)
        query = self._encode([layout.written(first, request.query)])
        # With one run, the query is in the document's, and only that run's end can be cut.
        if not second and (length := len(query.pop()) + layout.fixed_tokens) >= most:
            raise InvalidRequestError(
                f"the query has {length} tokens with the model's template, and the model takes "
                f"{most}, which leaves none for a document"
            )
        runs = self._text_runs(layout, documents, request.query, builder.enough(*query))
        prepared = builder.build([*query, *each] for each in runs)
        shorter = (i for i, each in enumerate(documents) if each != request.documents[i])
        return Prepared(prepared.sequences, sorted({*prepared.truncated, *shorter}))

    def _shortened(self, text: str, tokens: int) -> str:
        for characters in (tokens + _SPARE_TOKENS) * _CHARACTERS_PER_TOKEN, _LONGEST_SLICE:
            stop_if_abandoned()
            part = text[: min(characters, _LONGEST_SLICE)]
            offsets = self._tokenizer.encode_batch([part], add_special_tokens=False)[0].offsets
            if len(part) == len(text) or len(offsets) > tokens + _SPARE_TOKENS:
                break
        # A character of several tokens goes whole.
        return part[: min(offsets[tokens - 1][1], offsets[tokens][0])] if offsets[tokens:] else part

    def _text_runs(
        self, layout: Layout, texts: Sequence[str], query: str, enough: int | None
    ) -> Iterator[list[Ids]]:
        """The last run of text for each. No more than `enough` of its first tokens are needed."""
        last = next(run for run in reversed(layout.runs) if run.text)
        longest = enough and enough * _CHARACTERS_PER_TOKEN
        for wholes in _in_batches(layout.written(last, query, text) for text in texts):
            parts = [whole[:longest] for whole in wholes]
            for whole, part, ids in zip(wholes, parts, self._encode(parts), strict=True):
                is_short = enough and len(ids) < enough and len(part) < len(whole)
                yield self._encode([whole]) if is_short else [ids]

    def _encode(self, texts: list[str]) -> list[Ids]:
        stop_if_abandoned()
        short = iter(self._at_once([text for text in texts if len(text) <= SLICE]))
        return [
            next(short) if len(text) <= SLICE else encode_in_slices(self._slice, text, True)
            for text in texts
        ]

    def _slice(self, text: str, spaced: bool) -> list[int]:
        """A slice grows until it has a place to cut, which for some tokenizers must be a space."""
        if len(text) > _LONGEST_SLICE:
            raise InvalidRequestError(
                f"a text has over {_LONGEST_SLICE} characters with no break between words; split it"
            )
        return self._at_once([text])[0]

    def _at_once(self, texts: list[str]) -> list[list[int]]:
        encoded = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [each.ids for each in encoded]

    def _given_ids(self, request: EmbedRequest, most: int) -> Prepared:
        """Another tokenizer's ids would give nonsense. The model's special tokens tell its own."""
        runs = self._layout(None).runs
        opening = tuple(takewhile(lambda run: run.ids, runs))[:1]
        closing = tuple(takewhile(lambda run: run.ids, runs[::-1]))[:1]
        before, after = ([*chain(*(run.ids for run in each))] for each in (opening, closing))
        if not (frame := before + after):
            raise InvalidRequestError(f"nothing marks token ids as this model's own, {_SEND_TEXT}")
        inner: list[list[Ids]] = []
        for index, each in enumerate(request.token_ids):
            ids = list(each)
            text = ids[len(before) : len(ids) - len(after)]
            if ids != before + text + after:
                ends = f"begin with {before}" * bool(before), f"end with {after}" * bool(after)
                cause = f"do not {' and '.join(filter(None, ends))}, as the model's own do"
            elif (stray := min(ids)) < 0 or (stray := max(ids)) >= self.vocab_size:
                cause = f"have {shorten(stray)}, which is outside the model's {self.vocab_size}"
            elif max(frame) < _ASCII_IDS and not self._is_own(text[:most]):
                cause = "are not those that the model's tokenizer makes of their text"
            else:
                inner.append([text])
                continue
            raise InvalidRequestError(f"the token ids of text {index} {cause}, {_SEND_TEXT}")
        layout = Layout((*opening, next(run for run in runs if run.text), *closing))
        return _Builder(layout, most, request, self._layouts.cuts_start).build(iter(inner))

    def _is_own(self, ids: Ids) -> bool:
        """A special token, or a character that was cut in two, cannot come back from text."""
        text = self._tokenizer.decode(ids, skip_special_tokens=False)
        is_lossy = text.endswith("\ufffd") or text != self._tokenizer.decode(ids)
        return is_lossy or self._encode([text]) == [ids]


class _Builder:
    """Puts each sequence's runs of text between the layout's fixed tokens, within `most` in all."""

    def __init__(
        self, layout: Layout, most: int, request: EmbedRequest | RerankRequest, cuts_start: bool
    ) -> None:
        self._layout, self._most, self._request = layout, most, request
        self._room, self._cuts_start = most - layout.fixed_tokens, cuts_start
        if self._room < 1:
            raise InvalidRequestError(
                f"{most} tokens leave no room beside the model's special ones"
            )

    def enough(self, query: Ids = ()) -> int | None:
        """How many of a text's first tokens decide its sequence, unless all are needed."""
        is_cut = self._request.truncate and not self._cuts_start
        return max(self._room, len(query)) + _SPARE_TOKENS if is_cut else None

    def build(self, texts: Iterator[list[Ids]]) -> Prepared:
        layout, request = self._layout, self._request
        ids = array("i")
        counts: list[int] = []
        truncated = []
        for index, runs in enumerate(texts):
            if (length := sum(map(len, runs))) > self._room:
                if not request.truncate:
                    raise request.too_long(index, length + layout.fixed_tokens, self._most)
                runs = self._cut(runs)
                truncated.append(index)
            elif not length and not layout.fixed_tokens:
                raise InvalidRequestError(
                    f"{request.item} {index} is empty, and this model has no result for no tokens"
                )
            own = iter(runs)
            for run in layout.runs:
                part: Ids = next(own) if run.text else run.ids
                ids.extend(part)
                counts.append(len(part))
            if len(ids) > limits.MAX_ENCODED_TOKENS and not request.is_local:
                name = f"the request, up to {request.item} {index},"
                check_limit(name, len(ids), "tokens", limits.MAX_ENCODED_TOKENS)
        by_run = np.reshape(counts, (-1, len(layout.runs)))
        tokens = np.empty((len(ids), 2), np.int32)
        tokens[:, 0] = ids
        tokens[:, 1] = np.repeat([run.type for run in layout.runs] * len(by_run), counts)
        return Prepared(Sequences(tokens, by_run.sum(1).tolist(), layout.unpooled), truncated)

    def _cut(self, runs: list[Ids]) -> list[Ids]:
        """Of a pair, the longer loses tokens first, as under transformers' `longest_first`."""
        kept = [self._room]
        if len(runs) == 2:
            shorter = min(*map(len, runs), self._room // 2)
            kept = [shorter, self._room - shorter][:: -1 if len(runs[0]) > len(runs[1]) else 1]
        pairs = zip(runs, kept, strict=True)
        return [run[len(run) - n :] if self._cuts_start else run[:n] for run, n in pairs]


def _in_batches(texts: Iterator[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        if (size := size + len(text)) >= SLICE:
            yield batch
            batch, size = [], 0
    yield batch
