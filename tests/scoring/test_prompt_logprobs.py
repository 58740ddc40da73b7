"""vLLM's `prompt_logprobs`, on completions and chat."""

import re

import pytest

from kvrelay.core import limits
from tests.support.reference import load_reference, reference_logits
from tests.workers.fleet import text

PATH = "/v1/completions"
PLAIN = {"seed": 1, "ignore_eos": True, "max_tokens": 3}


def check(scores, reference, ids, alternatives):
    rows = reference_logits(reference, ids).log_softmax(-1)
    assert scores[0] is None
    for row, token, entry in zip(rows[:-1], ids[1:], scores[1:], strict=True):
        assert next(iter(entry)) == str(token) and len(entry) - alternatives in (0, 1)
        for id, each in entry.items():
            assert each["logprob"] == pytest.approx(float(row[int(id)]), abs=0.02)
        least, most = (int((row > row[token] + slack).sum()) for slack in (0.02, -0.02))
        assert least < entry[str(token)]["rank"] <= most
        ranked = {each["rank"]: each["logprob"] for each in entry.values()}
        best = [ranked[rank] for rank in range(1, alternatives + 1)]
        assert best == pytest.approx(row.topk(alternatives).values.tolist(), abs=0.02)


async def test_the_scores_are_transformers_and_change_nothing_else(stack, model_of):
    await stack.start()
    reference, prompts = load_reference(model_of("llama")), [list(text(9, 1)), list(text(70, 2))]
    for more in {}, {"logprobs": 1, "n": 2}, {"logprobs": 3, "echo": True}:
        plain = await stack.post(PATH, prompt=prompts, **PLAIN | more)
        scored = await stack.post(PATH, prompt=prompts, prompt_logprobs=2, **PLAIN | more)
        for index, choice in enumerate(scored["choices"]):
            check(choice.pop("prompt_logprobs"), reference, prompts[index // more.get("n", 1)], 2)
            other = plain["choices"][index]
            assert (choice["text"], bool(choice["logprobs"])) == (other["text"], bool(more))
            if more:
                widths = (
                    [len(top or ()) for top in it["logprobs"]["top_logprobs"]]
                    for it in (choice, other)
                )
                assert next(widths) == next(widths)

    messages = [{"role": "user", "content": "Hello wörld"}]
    ids = (await stack.post("/tokenize", messages=messages))["tokens"]
    chat = await stack.post(
        "/v1/chat/completions", messages=messages, prompt_logprobs=0, max_tokens=0
    )
    check(chat["prompt_logprobs"], reference, ids, 0)
    pieces = [
        each["decoded_token"] for entry in chat["prompt_logprobs"][1:] for each in entry.values()
    ]
    assert "Hello" in "".join(pieces) and chat["usage"]["completion_tokens"] == 0


async def test_what_cannot_be_scored_is_refused(stack, monkeypatch):
    await stack.start()
    monkeypatch.setattr(limits, "MAX_PROMPT_LOGPROBS", 30)
    for fields, cause in [
        ({"stream": True}, "prompt_logprobs cannot be streamed"),
        ({"prompt_logprobs": 21}, "prompt_logprobs: .* 20"),
        ({"logprobs": -1}, "top logprobs must be from 0"),
        ({"n": 2}, "the limit is 30"),
    ]:
        body = {"prompt": list(text(10)), "prompt_logprobs": 1} | fields
        assert re.search(cause, await stack.refusal(PATH, **body))
