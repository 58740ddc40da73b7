"""Turns an answer's deltas into a response's output items, and the events that build them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from kvrelay.core.job import FinishReason
from kvrelay.gateway.http.json_text import Json
from kvrelay.output.events import Delta, Summary


class _Item(ABC):
    """An item that is being written."""

    id_prefix: str

    def __init__(self, digest: str, index: int) -> None:
        self._id = f"{self.id_prefix}_{digest}{index:02x}"
        self._index = index
        self._pieces: list[str] = []

    def begin(self) -> Iterator[Json]:
        item = self.whole("in_progress")
        yield {"type": "response.output_item.added", "output_index": self._index, "item": item}

    def add(self, piece: str) -> Iterator[Json]:
        if piece:
            self._pieces.append(piece)
            yield self._progress("delta", delta=piece)

    def end(self, item: Json) -> Iterator[Json]:
        yield {"type": "response.output_item.done", "output_index": self._index, "item": item}

    def whole(self, status: str) -> Json:
        return {"id": self._id, "status": status, **self._fields(status)}

    @property
    def _text(self) -> str:
        return "".join(self._pieces)

    def _event(self, kind: str, **fields: object) -> Json:
        place = {"item_id": self._id, "output_index": self._index}
        return {"type": f"response.{kind}", **place, **fields}

    @abstractmethod
    def _fields(self, status: str) -> Json: ...

    @abstractmethod
    def _progress(self, step: str, **fields: object) -> Json: ...


class _Call(_Item):
    id_prefix = "fc"

    def __init__(self, digest: str, index: int, call: Json) -> None:
        super().__init__(digest, index)
        self._call = call

    def end(self, item: Json) -> Iterator[Json]:
        yield self._progress("done", name=item["name"], arguments=item["arguments"])
        yield from super().end(item)

    def _fields(self, status: str) -> Json:
        return {"type": "function_call", **self._call, "arguments": self._text}

    def _progress(self, step: str, **fields: object) -> Json:
        return self._event(f"function_call_arguments.{step}", **fields)


class _Prose(_Item):
    """An item whose text is the one part of its content."""

    def begin(self) -> Iterator[Json]:
        yield from super().begin()
        yield self._event("content_part.added", content_index=0, part=self._part())

    def end(self, item: Json) -> Iterator[Json]:
        (part,) = item["content"]
        yield self._progress("done", text=part["text"])
        yield self._event("content_part.done", content_index=0, part=part)
        yield from super().end(item)

    def _content(self, status: str) -> list[Json]:
        return [] if status == "in_progress" else [self._part()]

    @abstractmethod
    def _part(self) -> Json: ...


class _Thought(_Prose):
    id_prefix = "rs"

    def _fields(self, status: str) -> Json:
        return {"type": "reasoning", "summary": [], "content": self._content(status)}

    def _part(self) -> Json:
        return {"type": "reasoning_text", "text": self._text}

    def _progress(self, step: str, **fields: object) -> Json:
        return self._event(f"reasoning_text.{step}", content_index=0, **fields)


class _Message(_Prose):
    id_prefix = "msg"

    def _fields(self, status: str) -> Json:
        return {"type": "message", "role": "assistant", "content": self._content(status)}

    def _part(self) -> Json:
        return {"type": "output_text", "text": self._text, "annotations": [], "logprobs": []}

    def _progress(self, step: str, **fields: object) -> Json:
        return self._event(f"output_text.{step}", content_index=0, logprobs=[], **fields)


class Output:
    """`items` are those that have ended. `names` has the fields that name each tool in a call."""

    def __init__(self, digest: str, names: dict[str, Json]) -> None:
        self.items: list[Json] = []
        self._digest = digest
        self._names = names
        self._open: _Item | None = None
        self._calls = 0

    def add(self, delta: Delta) -> Iterator[Json]:
        if delta.reasoning:
            yield from self._write(_Thought, delta.reasoning)
        if delta.text:
            yield from self._write(_Message, delta.text)
        for piece in delta.tool_calls:
            if piece.id:
                yield from self._close("completed")
                call = {"call_id": piece.id, **self._names[piece.name]}
                self._open = _Call(self._digest, len(self.items), call)
                self._calls += 1
                yield from self._open.begin()
            assert self._open
            yield from self._open.add(piece.arguments)

    def end(self, summary: Summary) -> Iterator[Json]:
        cut_short = summary.finish_reason is FinishReason.LENGTH
        if not self._calls:
            if not cut_short:  # even an empty answer is a message, which agents wait for
                yield from self._write(_Message, "")
            yield from self._close("incomplete" if cut_short else "completed")
        # A call that was cut short gets no done event, on which clients would run it.
        elif self._calls == len(summary.tool_calls):
            yield from self._close("completed")

    def _write(self, kind: type[_Prose], text: str) -> Iterator[Json]:
        if not isinstance(self._open, kind):
            yield from self._close("completed")
            self._open = kind(self._digest, len(self.items))
            yield from self._open.begin()
        yield from self._open.add(text)

    def _close(self, status: str) -> Iterator[Json]:
        if self._open:
            self.items.append(self._open.whole(status))
            yield from self._open.end(self.items[-1])
            self._open = None
