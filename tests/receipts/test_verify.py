"""Answers from a real gateway and workers verify in another engine, and changed ones do not."""

import asyncio
import copy
import itertools
import json
import re
import subprocess
from collections import Counter
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from kvrelay.cli.main import app
from kvrelay.cli.verify.answers import answer_in
from kvrelay.cli.verify.verifier import Outcome, Result
from kvrelay.core.cache_layout import KVDType
from kvrelay.core.receipt import Receipt
from kvrelay.hub.served_adapters import resolve_adapters
from tests.receipts.saving import (
    CHAT,
    COMPLETIONS,
    KINDS,
    MESSAGES,
    RESPONSES,
    TEMPLATE,
    URLS,
    body_of,
    saved,
    set_clock,
    start,
    verifying,
)
from tests.support.anthropic_sdk import open_anthropic
from tests.support.cluster import KVRELAY, PATIENCE
from tests.support.drafts import words_of

VERIFIED = Result(Outcome.VERIFIED)
_WRITTEN = "content", "text", "thinking", "reasoning", "reasoning_content", "arguments", "city"


@pytest.fixture(autouse=True)
def counted_seeds(monkeypatch):
    """The server chooses the seeds, so that only a receipt has them. Runs should still repeat."""
    monkeypatch.setattr("kvrelay.gateway.http.fields.fresh_seed", itertools.count(1).__next__)


def texts_in(value):
    """Each object and key under which a reply has text that the model wrote."""
    entries = value.items() if isinstance(value, dict) else enumerate(value)
    for key, inner in entries:
        if isinstance(inner, dict | list):
            yield from texts_in(inner)
        elif key in _WRITTEN and isinstance(inner, str):
            yield value, key


def with_a_word_changed(line, number):
    """`number` chooses the text and its word. An answer with no word gains one."""
    line = copy.deepcopy(line)
    reply = line["response"]
    places = list(
        texts_in(reply.get("choices") or reply.get("output") or reply.get("content") or [])
    )
    if not places:
        reply.get("content", reply.get("output")).append({"type": "text", "text": "forged"})
        return line
    holder, key = places[number % len(places)]
    words = list(re.finditer(r"\w+", holder[key]))
    start, end = words[number % len(words)].span() if words else (0, 0)
    holder[key] = f"{holder[key][:start]}forged{holder[key][end:]}"
    return line


@pytest.mark.slow
async def test_saved_answers_verify_and_each_with_a_changed_word_fails(stack, monkeypatch):
    count = 200
    await start(stack, "smolvlm", prefill=1)
    set_clock(monkeypatch, 2026, 5, 1)
    lines = []
    for first in range(0, count, 8):
        kinds = [(URLS[n % 4], KINDS[n // 4 % len(KINDS)], n) for n in range(first, first + 8)]
        lines += await asyncio.gather(*(saved(stack, it[0], body_of(*it)) for it in kinds))
    choices = [choice for it in lines for choice in answer_in(it["response"]).choices]
    assert sum(bool(it.calls) for it in choices) >= count // 12
    assert sum(bool(it.reasoning) for it in choices) >= count // 12
    assert sum(it.text.startswith('{"city"') for it in choices) >= count // 12
    assert any(it.rest.get("stop_sequence") for it in choices)
    set_clock(monkeypatch, 2027, 9, 30)

    async with verifying(stack.fleet.bundle) as verify:
        results = await verify(*lines)
        changed = await verify(*(with_a_word_changed(it, n) for n, it in enumerate(lines)))

    assert [it for it in zip(results, lines, strict=True) if it[0] != VERIFIED] == []
    assert Counter(it.outcome for it in changed) == {Outcome.DIFFERS: count}


def edited(line, *path, to):
    line = copy.deepcopy(line)
    holder = line
    for step in path[:-1]:
        holder = holder[step]
    holder[path[-1]] = to(holder[path[-1]]) if callable(to) else to
    return line


async def test_it_says_where_an_answer_departs_and_stops_there(stack):
    await start(stack)
    bias = words_of(stack.bench.prompter.tokenizer, 512)
    body = body_of(CHAT, seed=1, max_tokens=300, logit_bias=bias)
    prose = await saved(stack, CHAT, body)
    scored = await saved(stack, CHAT, body | {"max_tokens": 9, "logprobs": True, "n": 2})
    calling = await saved(stack, MESSAGES, body_of(MESSAGES, "tools", seed=1))
    text = prose["response"]["choices"][0]["message"]["content"]
    content, second = ("response", "choices", 0, "message", "content"), ("response", "choices", 1)
    early = edited(prose, *content, to=f"{text[:40]}\x1b[2J{text[40:]}")

    async with verifying(stack.fleet.bundle) as verify:
        steps, forward = [], verify.engine.decoder.forward
        verify.engine.decoder.forward = lambda batch: steps.append(1) or forward(batch)
        assert await verify(prose) == [VERIFIED]
        assert verify.verifier.tokens == 300 and len(steps) <= 12
        (result,) = await verify(early)
        assert verify.verifier.tokens < 300 + 30
        assert result.detail.startswith(
            f"text, character 41, after {text[10:40]!r}: the reply has '\\x1b[2J"
        )

        logprob = *second, "logprobs", "content", 3, "logprob"
        call = {"type": "tool_use", "id": "a", "name": "pay", "input": {}}
        cases = {
            "the reply has no more": edited(prose, *content, to=text[:-3]),
            "the model gives no more": edited(prose, *content, to=text + " And"),
            "the receipt is from kvrelay '0.0.1'": edited(
                early,
                "response",
                "receipt",
                to=lambda it: str(replace(Receipt.parse(it), release="0.0.1")),
            ),
            "finish_reason": edited(prose, *content[:3], "finish_reason", to="stop"),
            "usage.completion_tokens": edited(
                prose, "response", "usage", "completion_tokens", to=9
            ),
            "choice 1, logprobs.content[3].logprob": edited(
                scored, *logprob, to=lambda it: it - 1e-6
            ),
            "choice 1, logprobs: the reply has nothing": edited(
                scored, *second, "logprobs", to=None
            ),
            "the reply has 1 choices": edited(scored, "response", "choices", to=lambda it: it[:1]),
            "tool_calls[0].input": edited(calling, "response", "content", 0, "input", "x", to=None),
            "tool_calls[1]: the reply has a call of 'pay'": edited(
                calling, "response", "content", to=lambda it: [*it, call]
            ),
        }
        for (place, _), result in zip(cases.items(), await verify(*cases.values()), strict=True):
            assert result.outcome is Outcome.DIFFERS and place in result.detail, result
        assert await verify(edited(calling, "response", "content", 0, "id", to="x")) == [VERIFIED]


async def test_nothing_that_a_reader_would_see_can_be_hidden_from_the_check(stack):
    await start(stack)
    chat, response = [await saved(stack, url, body_of(url, seed=1)) for url in (CHAT, RESPONSES)]
    message, item = ("response", "choices", 0, "message"), ("response", "output", 0)
    forged = edited(chat, *message, "content", to="forged")["response"]
    (part,) = response["response"]["output"][0]["content"]
    start_of, rest = (part | {"text": text} for text in (part["text"][:5], part["text"][5:]))
    differing = [
        edited(chat, *message, "role", to="user"),
        edited(response, *item, "role", to="user"),
        edited(response, *item, "content", to=[part | {"refusal": "forged"}]),
        edited(response, *item, "content", to=[start_of, rest | {"type": "hidden"}]),
        edited(response, *item, to=lambda it: it | {"summary": [start_of], "content": [rest]}),
    ]
    ambiguous = [
        edited(chat, "response", to=lambda it: forged | {"body": it}),
        edited(chat, "request", to=lambda it: {"messages": "forged", "body": it}),
        edited(chat, "response", to=lambda it: '{"choices": "forged", ' + json.dumps(it)[1:]),
    ]
    async with verifying(stack.fleet.bundle) as verify:
        assert await verify(chat, response) == [VERIFIED] * 2
        assert {it.outcome for it in await verify(*differing)} == {Outcome.DIFFERS}
        assert {it.outcome for it in await verify(*ambiguous)} == {Outcome.UNVERIFIABLE}


async def test_replies_verify_as_the_official_clients_save_them(stack):
    await start(stack)
    lines, chat = [], stack.sdk.chat.completions

    def keep(body, reply):
        assert reply.receipt.startswith("kvr1;") and reply.system_fingerprint.startswith("fp_")
        lines.append({"request": body, "response": reply.model_dump(mode="json", warnings=False)})

    # The last is a call that the limit cuts short, which a stream shows and a whole reply does not.
    cases = [("reasoning", {}), ("tools", {}), ("tools", {"max_tokens": 52})]
    async with open_anthropic(stack.bench) as anthropic:
        for kind, more in cases:
            body = body_of(CHAT, kind, seed=2, logprobs=True, top_logprobs=1, **more)
            arguments = {"model": "any", "messages": body.pop("messages"), "extra_body": body}
            keep(arguments, await chat.create(**arguments))
            async with chat.stream(**arguments) as stream:
                await stream.until_done()
                keep(arguments | {"stream": True, "n": None}, stream.current_completion_snapshot)
            body = body_of(MESSAGES, kind, model="any", extra_body={"seed": 2}, **more)
            if kind == "reasoning":
                body["thinking"]["display"] = "omitted"
            keep(body, await anthropic.messages.create(**body))
            async with anthropic.messages.stream(**body) as stream:
                keep(body, await stream.get_final_message())
    whole, streamed, _, cut = (answer_in(it["response"]).choices[0] for it in lines[-4:])
    assert streamed.calls and cut.calls and not whole.calls
    body = body_of(RESPONSES, "tools", model="any")
    keep(body, await stack.sdk.responses.create(**body))
    async with stack.sdk.responses.stream(**body) as stream:
        keep(body, await stream.get_final_response())
    body = body_of(COMPLETIONS, model="any", echo=True, logprobs=1, max_tokens=0)
    keep(body, await stack.sdk.completions.create(**body))
    lines.append(await saved(stack, CHAT, body_of(CHAT, "reasoning", include_reasoning=False)))
    request, response = lines[0].values()
    batch = {"custom_id": "a", "response": {"status_code": 200, "body": response}, "error": None}
    lines.append({"request": {"custom_id": "a", "url": CHAT, "body": request}, "response": batch})
    lines.append({"request": json.dumps(request), "response": json.dumps(response), "note": 1})
    arguments = "response", "choices", 0, "message", "tool_calls", 0, "function", "arguments"

    async with verifying(stack.fleet.bundle) as verify:
        assert await verify(*lines) == [VERIFIED] * len(lines)
        (forged,) = await verify(edited(lines[9], *arguments, to='{"city": "Rome"}'))
    assert forged.outcome is Outcome.DIFFERS


async def test_a_line_that_cannot_be_verified_names_the_cause_and_stops_no_other(stack, bundle_of):
    await start(stack)
    good = await saved(stack, CHAT, body_of(CHAT))
    stored = await saved(stack, RESPONSES, body_of(RESPONSES))
    following = body_of(RESPONSES, previous_response_id=stored["response"]["id"])
    picture = [{"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}]
    question = "request", "messages", 0, "content"
    cases = {
        "not JSON": b"{",
        "the line has no response": {"request": good["request"]},
        "has no receipt": edited(good, "response", "receipt", to=None),
        "receipt is damaged": edited(good, "response", "receipt", to=lambda it: it[:-9]),
        "the prompt differs": edited(good, *question, to="Another question"),
        "previous_response_id": await saved(stack, RESPONSES, following),
        "item_reference": edited(stored, "request", "input", to=[{"id": "msg_1"}]),
        "base64": edited(good, *question, to=picture),
        "is an error": edited(good, "response", to={"error": {"message": "no"}}),
        "is not a reply of": edited(good, "response", to={"object": "list", "data": []}),
        "is a list": edited(good, "response", to=[good["response"]]),
        "where a text belongs": edited(good, "response", "choices", 0, "message", "content", to=7),
    }

    async with verifying(stack.fleet.bundle) as verify:
        *results, last = await verify(*cases.values(), good)
    for cause, result in zip(cases, results, strict=True):
        assert result.outcome is Outcome.UNVERIFIABLE and cause in result.detail, result
    assert last == VERIFIED

    others = {
        "its model is": verifying(bundle_of("llama", seed=1)),
        "its chat template is": verifying(stack.fleet.bundle, None),
        "its numerics are": verifying(stack.fleet.bundle, kv_dtype=KVDType.FLOAT16),
    }
    for cause, other in others.items():
        async with other as verify:
            (result,) = await verify(good)
        assert result.outcome is Outcome.UNVERIFIABLE and cause in result.detail, result


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "lfm2", "phi3"])
async def test_long_drafts_and_preemption_change_no_token_in_any_kind_of_cache(stack, family):
    await start(stack, family)
    bias = words_of(stack.bench.prompter.tokenizer, 512)
    options = {"max_tokens": 330, "logit_bias": bias, "ignore_eos": True, "logprobs": 1}
    bodies = [body_of(COMPLETIONS, number=n, seed=n, **options) for n in range(8)]
    lines = await asyncio.gather(*(saved(stack, COMPLETIONS, body) for body in bodies))
    needed = stack.decode[0].engine.cache.footprint.size(512, 0)

    async with verifying(stack.fleet.bundle, kv_cache_bytes=2 * needed) as verify:
        assert await verify(*lines) == [VERIFIED] * len(lines)
        assert verify.engine.counters.accepted_tokens > 8 * 200
        assert verify.engine.counters.preemptions or family == "gemma3"


@pytest.mark.slow
async def test_the_command_reads_a_file_as_windows_saves_it_and_sets_its_status(
    stack, adapters_of, bundle_of, tmp_path
):
    folder = adapters_of("llama")["all"]
    await start(stack, adapters=resolve_adapters({"tuned": folder}, bundle_of("llama")))
    base, tuned = [
        await saved(stack, CHAT, body_of(CHAT, model=model.name))
        for model in stack.bench.front.models.models
    ]
    assert "adapter=" in tuned["response"]["receipt"]
    (template := tmp_path / "template.jinja").write_text(TEMPLATE)

    def arguments(*lines, flags):
        text = "\r\n\r\n".join(json.dumps(it, ensure_ascii=False) for it in lines)
        (file := tmp_path / "answers.jsonl").write_bytes(text.encode("utf-8-sig"))
        model = "--model", stack.fleet.bundle.path, "--chat-template", template
        return ["verify", *map(str, (file, *model, *flags))]

    async def run(*lines, flags=()):
        return await asyncio.to_thread(CliRunner().invoke, app, arguments(*lines, flags=flags))

    command = [*KVRELAY, *arguments(base, tuned, flags=["--adapter", folder])]
    done = await asyncio.to_thread(
        subprocess.run, command, capture_output=True, text=True, timeout=PATIENCE
    )
    assert (done.returncode, done.stdout) == (0, "line 1: verified\nline 3: verified\n")
    assert done.stderr.startswith("Verified: 2. Differs: 0. Cannot be verified: 0.")
    done = await run(tuned, base)
    assert done.exit_code == 4 and "line 1: cannot be verified: " in done.stdout
    assert "its adapter is" in done.stdout
    done = await run(with_a_word_changed(base, 0), {}, flags=["--json"])
    results = [(it["line"], it["result"]) for it in map(json.loads, done.stdout.splitlines())]
    assert (done.exit_code, results) == (3, [(1, "differs"), (3, "unverifiable")])
    assert "nothing was verified" in str((await run()).exception)
