"""/tokenize, /detokenize and Detokenize, against transformers' tokenizers."""

import grpc
import pytest
import transformers

from kvrelay.core import limits
from kvrelay.v1 import inference_pb2 as pb

TEXT = "Hello wörld, 日本 and the rest"
MESSAGES = [{"role": "user", "content": "What is the weather?"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


@pytest.mark.parametrize("family", ["llama2", "llama3"])
async def test_text_in_both_dialects(stack, model_of, family):
    await stack.start(family, decode=0)
    reference = transformers.AutoTokenizer.from_pretrained(model_of(family))
    with_bos, bare = (reference.encode(TEXT, add_special_tokens=add) for add in (True, False))
    assert with_bos != bare
    for body, expected in (
        ({"prompt": TEXT, "model": "any"}, with_bos),
        ({"prompt": TEXT, "add_special_tokens": False}, bare),
        ({"content": TEXT}, bare),
        ({"content": TEXT, "add_special": True}, with_bos),
        ({"content": TEXT, "add_special": True, "parse_special": False}, with_bos),
        ({"content": ""}, []),
    ):
        found = await stack.post("/tokenize", **body)
        assert (found["tokens"], found["count"]) == (expected, len(expected))
    for ids in bare, with_bos:
        text = reference.decode(ids)
        assert await stack.post("/detokenize", tokens=ids) == {"prompt": text, "content": text}
        assert (await stack.stub.Detokenize(pb.DetokenizeRequest(token_ids=ids))).text == text
    skipping = pb.DetokenizeRequest(token_ids=with_bos, skip_special_tokens=True)
    assert (await stack.stub.Detokenize(skipping)).text == TEXT

    info = (await stack.http.get("/tokenizer_info")).json()
    assert info == {"bos_token": reference.bos_token, "eos_token": reference.eos_token}
    parsed = await stack.post("/tokenize", content=reference.eos_token)
    spelled = await stack.post("/tokenize", content=reference.eos_token, parse_special=False)
    assert parsed["tokens"] == [reference.eos_token_id]
    assert reference.eos_token_id not in spelled["tokens"]


async def test_pieces_and_a_text_far_longer_than_the_context(stack):
    await stack.start(decode=0)
    found = await stack.post("/tokenize", content=TEXT, with_pieces=True, return_token_strs=True)
    pieces = [token["piece"] for token in found["tokens"]]
    assert b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in pieces) == TEXT.encode()
    assert found["token_strs"][-1] == pieces[-1]

    long = await stack.post("/tokenize", prompt=TEXT * 1000)
    assert long["count"] > 5 * long["max_model_len"]
    assert (await stack.post("/detokenize", tokens=long["tokens"]))["prompt"] == TEXT * 1000


async def test_messages_give_the_tokens_that_a_chat_would_send(stack, model_of):
    await stack.start()
    reference = transformers.AutoTokenizer.from_pretrained(model_of("llama"))
    expected = reference.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert (await stack.post("/tokenize", messages=MESSAGES))["tokens"] == expected

    chat = {"messages": MESSAGES, "tools": TOOLS, "max_tokens": 1}
    usage = (await stack.post("/v1/chat/completions", **chat))["usage"]
    assert (
        (await stack.post("/tokenize", **chat))["count"] == usage["prompt_tokens"] > len(expected)
    )


async def test_refusals(stack, monkeypatch):
    await stack.start(decode=0)
    monkeypatch.setattr(limits, "MAX_DETOKENIZED_BYTES", 50)
    for path, body, cause in (
        ("/tokenize", {}, "exactly one of"),
        ("/tokenize", {"prompt": "a", "messages": MESSAGES}, "exactly one of"),
        ("/tokenize", {"prompt": "a", "tools": TOOLS}, "tools need messages"),
        ("/tokenize", {"prompt": "a", "colour": 1}, "colour"),
        ("/tokenize", {"prompt": "a" * 1_000_001}, "the limit is 1000000"),
        ("/tokenize", {"messages": MESSAGES, "add_special_tokens": True}, "add_special_tokens"),
        ("/detokenize", {"tokens": [5, -1]}, "outside the vocabulary"),
        ("/detokenize", {"tokens": ["a"]}, "tokens[0]"),
        ("/detokenize", {"tokens": [100] * 51}, "the limit is 50"),
    ):
        assert cause in await stack.refusal(path, **body)
    with pytest.raises(grpc.aio.AioRpcError, match="outside the vocabulary"):
        await stack.stub.Detokenize(pb.DetokenizeRequest(token_ids=[100_000]))


async def test_a_chat_far_past_the_context_is_counted_but_not_answered(stack, model_of):
    await stack.start(decode=0)
    long = [{"role": "user", "content": "one two three " * 3000}]
    reference = transformers.AutoTokenizer.from_pretrained(model_of("llama"))
    count = len(reference.apply_chat_template(long, add_generation_prompt=True)["input_ids"])
    assert (await stack.post("/tokenize", messages=long))["count"] == count
    assert await stack.post("/v1/messages/count_tokens", messages=long) == {"input_tokens": count}
    counted = await stack.post("/v1/responses/input_tokens", input=long, model="any")
    assert counted == {"object": "response.input_tokens", "input_tokens": count}
    assert len(await stack.bench.client.tokenize(long)) == count
    text = long[0]["content"]
    assert list(await stack.bench.client.tokenize(text, raw=True)) == reference.encode(text)
    assert "or more tokens" in await stack.refusal("/v1/chat/completions", messages=long)
    over = [{"role": "user", "content": "a" * 1_000_001}]
    assert "the limit is 1000000" in await stack.refusal("/tokenize", messages=over)
