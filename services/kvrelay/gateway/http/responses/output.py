"""Turns an answer's deltas into a response's output items, and the events that build them."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator

from kvrelay.core.job import FinishReason
from kvrelay.gateway.http.json_text import Json
from kvrelay.gateway.http.openai.free_text import InputReader
from kvrelay.gateway.http.responses import built_in
from kvrelay.gateway.http.responses.tools import Callee
from kvrelay.output.events import Delta, Summary


class _Item(ABC):
    """An item that is being written."""

    id_prefix: str

    def __init__(self, stem: str, index: int) -> None:
        self._id = f"{self.id_prefix}_{stem}{index:02x}"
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

    def so_far(self, status: str) -> Json | None:
        """The item as its events have built it."""
        return self.whole(status)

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

    def __init__(self, stem: str, index: int, call: Json) -> None:
        super().__init__(stem, index)
        self._call = call

    def so_far(self, status: str) -> Json | None:
        """Half a call is left out of a response that has ended."""
        return self.whole(status) if status == "in_progress" else None

    def end(self, item: Json) -> Iterator[Json]:
        yield self._progress("done", name=item["name"], arguments=item["arguments"])
        yield from super().end(item)

    def _fields(self, status: str) -> Json:
        return {"type": "function_call", **self._call, "arguments": self._text}

    def _progress(self, step: str, **fields: object) -> Json:
        return self._event(f"function_call_arguments.{step}", **fields)


class _CustomCall(_Call):
    id_prefix = "ctc"

    def __init__(self, stem: str, index: int, call: Json) -> None:
        super().__init__(stem, index, call)
        self._input = InputReader()

    def add(self, piece: str) -> Iterator[Json]:
        return super().add(self._input.read(piece))

    def end(self, item: Json) -> Iterator[Json]:
        yield self._progress("done", input=item["input"])
        yield from _Item.end(self, item)

    def _fields(self, status: str) -> Json:
        return {"type": "custom_tool_call", **self._call, "input": self._text}

    def _progress(self, step: str, **fields: object) -> Json:
        return self._event(f"custom_tool_call_input.{step}", **fields)


class _BuiltInCall(_Call):
    """Its arguments are an object, which clients need whole in its first event too."""

    def __init__(self, stem: str, index: int, call: Json, kind: str) -> None:
        super().__init__(stem, index, call)
        self._kind = kind

    def begin(self) -> Iterator[Json]:
        return iter(())

    def add(self, piece: str) -> Iterator[Json]:
        self._pieces.append(piece)
        return iter(())

    def so_far(self, status: str) -> Json | None:
        return None

    def end(self, item: Json) -> Iterator[Json]:
        yield from super().begin()
        yield from _Item.end(self, item)

    def _fields(self, status: str) -> Json:
        arguments = built_in.item_fields(self._kind, json.loads(self._text))
        return {"type": f"{self._kind}_call", **self._call, **arguments}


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

    def so_far(self, status: str) -> Json | None:
        return self.whole(status) | {"content": [self._part()]}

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
    """`items` are those that have ended. Each one's id is made of `stem` and its index."""

    def __init__(self, stem: str, callees: dict[str, Callee]) -> None:
        self.items: list[Json] = []
        self._stem = stem
        self._callees = callees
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
                self._open = self._call(piece.id, self._callees[piece.name])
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

    def so_far(self, status: str = "incomplete") -> list[Json]:
        """With the item that is still open, which gets this status."""
        last = self._open and self._open.so_far(status)
        return [*self.items, last] if last else list(self.items)

    def _call(self, call_id: str, callee: Callee) -> _Call:
        fields = self._stem, len(self.items), {"call_id": call_id, **callee.naming}
        if callee.type in built_in.ARGUMENTS:
            return _BuiltInCall(*fields, callee.type)
        return _CustomCall(*fields) if callee.type == "custom" else _Call(*fields)

    def _write(self, kind: type[_Prose], text: str) -> Iterator[Json]:
        if not isinstance(self._open, kind):
            yield from self._close("completed")
            self._open = kind(self._stem, len(self.items))
            yield from self._open.begin()
        yield from self._open.add(text)

    def _close(self, status: str) -> Iterator[Json]:
        if self._open:
            item, self._open = self._open, None
            self.items.append(item.whole(status))
            yield from item.end(self.items[-1])
