"""A long text is tokenized in slices, which change no token and can be given up between."""

import random
import threading

import pytest

from kvrelay.core.executor import FairExecutor
from kvrelay.tokenizer import slices

PIECES = [
    *("the ", "cat", " Once upon a time", "12345", "0" * 700, "a" * 900, " " * 600, "\n", "\n\n  "),
    *("\r\n", "你好，世界", "😀" * 300, "e\u0301", "'s", "...", "\t", " " * 2500 + "\n"),
]


@pytest.mark.parametrize("model", ["smolvlm", "llama2", "llama3"])
@pytest.mark.parametrize("seed", range(4))
def test_slices_give_the_tokens_of_the_whole(kit_of, monkeypatch, model, seed):
    tokenizer, pick = kit_of(model).tokenizer, random.Random(seed)
    text = "".join(pick.choices(PIECES, [20 if len(p) < 20 else 1 for p in PIECES], k=1000))
    monkeypatch.setattr(slices, "SLICE", len(text))
    whole = tokenizer.encode(text)
    monkeypatch.setattr(slices, "SLICE", 2048)
    assert len(text) > 8 * 2048 and tokenizer.encode(text) == whole


@pytest.mark.parametrize("unit", ["😀", "你好世界", "a", "7"])
def test_no_call_of_the_library_is_long_and_abandoned_work_stops(kit_of, monkeypatch, unit):
    tokenizer, lengths = kit_of("smolvlm").tokenizer, []
    encode, begun, given_up = tokenizer._vocabulary.encode, threading.Event(), threading.Event()

    def counted(text, spaced):
        lengths.append(len(text))
        if lengths.count(slices.SLICE) == 2:
            begun.set()
            given_up.wait(60)
        return encode(text, spaced)

    monkeypatch.setattr(tokenizer._vocabulary, "encode", counted)
    lanes = FairExecutor("test", 1)
    job = lanes.submit(0, lambda: tokenizer.encode(unit * (1_000_000 // len(unit))))
    assert begun.wait(60) and job.cancel()
    given_up.set()
    lanes.submit(0, int).result(60)

    assert max(lengths) == slices.SLICE and lengths.count(slices.SLICE) == 2
