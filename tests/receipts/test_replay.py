"""A request that carries a receipt gets the same answer, or a refusal that says what differs."""

import asyncio
import json
from dataclasses import replace

import pytest

from kvrelay.cli.batch.bodies import body_to_send
from kvrelay.cli.batch.lines import Request as BatchLine
from kvrelay.cli.verify.answers import answer_in
from kvrelay.client import InvalidRequestError
from kvrelay.core.errors import UnavailableError
from kvrelay.core.receipt import Receipt
from kvrelay.rpc.transport import open_channel
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub
from tests.receipts.saving import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    SCHEMA,
    TEMPLATE,
    URLS,
    body_of,
    other_gateway,
    set_clock,
    start,
)
from tests.support.scripted_agent import start_agents
from tests.support.scripted_worker import Cue


def events_of(response):
    data = (it.removeprefix("data: ") for it in response.text.splitlines() if it.startswith("data"))
    return [json.loads(each) for each in data if each != "[DONE]"]


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


async def test_every_api_answers_again_under_other_defaults_on_another_day(stack, monkeypatch):
    await start(stack)
    set_clock(monkeypatch, 2026, 5, 1)
    asked = [(url, body_of(url, kind)) for url in URLS for kind in ("tools", "reasoning")]
    replies = [await stack.post(url, **body) for url, body in asked]
    said = await stack.client.generate("Hello", max_tokens=24)
    set_clock(monkeypatch, 2027, 9, 30)
    bench, http = await other_gateway(stack, sampling_overrides={"temperature": 1.5, "top_k": 3})

    for (url, body), reply in zip(asked, replies, strict=True):
        again = (await http.post(url, json=body | {"receipt": reply["receipt"]})).json()
        assert answer_in(again) == answer_in(reply) and again["receipt"] == reply["receipt"]
        assert "story" not in reply["receipt"] and len(reply["receipt"]) < 512
    seeded = (await http.post(CHAT, json=asked[1][1] | {"seed": replies[1]["seed"]})).json()
    assert answer_in(seeded).choices != answer_in(replies[1]).choices
    assert seeded["system_fingerprint"] != replies[1]["system_fingerprint"]
    again = await bench.client.generate("Hello", max_tokens=24, receipt=said.receipt)
    assert (again.token_ids, again.seed, again.receipt) == (said.token_ids, said.seed, said.receipt)
    assert again.system_fingerprint == said.system_fingerprint == replies[0]["system_fingerprint"]
    receipt = Receipt.parse(said.receipt)
    assert (receipt.date, receipt.temperature, receipt.context) == ("2026-05-01", 0.8, 0)
    with pytest.raises(InvalidRequestError, match="the prompt differs"):
        await bench.client.generate("Hello!", max_tokens=24, receipt=said.receipt)


async def test_a_changed_request_is_refused_by_name(agent_bench):
    http, body = agent_bench.http, body_of(CHAT)
    body |= {"receipt": (await http.post(CHAT, json=body)).json()["receipt"]}
    changes = {
        "the prompt differs": [body_of(CHAT, number=1), body_of(CHAT, "tools")],
        "an option differs": [
            *({"max_tokens": 25}, {"n": 2}, {"stop": "x"}, {"logit_bias": {"101": 1}}),
            *({"presence_penalty": 1}, {"frequency_penalty": 1}, {"min_tokens": 1}),
            *({"ignore_eos": True}, {"stop_token_ids": [101]}, {"penalty_window": 4}),
        ],
        "the constraint, a tool's": [
            *({"json_schema": SCHEMA}, {"reasoning_budget": 3}, {"reasoning_format": "none"}),
        ],
        "request's seed is 1, and the receipt's is": [{"seed": 1}],
        "request's temperature is 0.5, and the receipt's is 1.0": [{"temperature": 0.5}],
    }
    for cause, each in changes.items():
        for change in each:
            response = await http.post(CHAT, json=body | change)
            assert cause in refusal(response), change
            assert response.json()["error"]["code"] == "receipt_mismatch"
    assert "checksum" in refusal(
        await http.post(CHAT, json=body | {"receipt": body["receipt"][:-1]})
    )
    assert len(agent_bench.decode[0].requests) == 1

    same = {"user": "auditor", "cache_salt": "cold", "priority": 1, "temperature": 1, "seed": -1}
    assert (await http.post(CHAT, json=body | same)).json()["receipt"] == body["receipt"]


@pytest.fixture
async def agent_bench(bench):
    await start_agents(bench)
    return bench


async def test_a_later_prompt_of_a_list_is_checked_before_any_answer(agent_bench):
    http, body = agent_bench.http, {"prompt": ["one", "two"], "max_tokens": 2}
    receipt = (await http.post(COMPLETIONS, json=body)).json()["receipt"]

    changed = await http.post(
        COMPLETIONS, json=body | {"prompt": ["one", "ten"], "receipt": receipt}
    )

    assert "the prompt differs" in refusal(changed) and len(agent_bench.decode[0].requests) == 2


async def test_a_stream_begins_and_ends_with_the_whole_replys_receipt(agent_bench):
    for url in URLS:
        body = body_of(url, seed=3)
        whole = (await agent_bench.http.post(url, json=body)).json()
        events = events_of(await agent_bench.http.post(url, json=body | {"stream": True}))
        heads = [it.get("response") or it.get("message") or it for it in events]
        for head in heads[0], heads[-2 if url == MESSAGES else -1]:
            assert head["receipt"] == whole["receipt"]
            assert head["system_fingerprint"] == whole["system_fingerprint"]
        if url in (CHAT, COMPLETIONS):
            assert {it["system_fingerprint"] for it in heads} == {whole["system_fingerprint"]}
            assert sum("receipt" in it for it in heads) == 2


async def test_a_stream_that_opens_before_a_worker_has_its_prompt_has_the_receipt(bench):
    await start_agents(bench, keep_alive_seconds=0.05)
    bench.decode[0].cues.append(Cue(hold := asyncio.Event()))
    body = body_of(COMPLETIONS, seed=3)

    async with bench.http.stream("POST", COMPLETIONS, json=body | {"stream": True}) as response:
        first = json.loads((await anext(response.aiter_lines())).removeprefix("data: "))
        hold.set()

    assert first["receipt"] == (await bench.http.post(COMPLETIONS, json=body)).json()["receipt"]


async def test_another_model_adapter_or_template_is_refused_and_no_key_gains_a_model(
    site, tmp_path
):
    await site.add("one", 0, tuned="d" * 32)
    await site.add("two", 1)
    (tmp_path / "own.jinja").write_text(TEMPLATE)
    await site.start(
        '[models.one]\n[models.two]\n[models.dated]\nmodel = "one"\nchat_template = "own.jinja"\n'
        '[models.tuned]\nadapter = "tuned"\nbase = "one"\n',
        '[tenants.all]\nkeys = ["key-a"]\n[tenants.few]\nkeys = ["key-f"]\nmodels = ["two"]\n',
    )
    one, tuned = [(await site.post(it, CHAT, "key-a")).json() for it in ("one", "tuned")]

    async def replay(model, reply, key="key-a"):
        return await site.post(model, CHAT, key, receipt=reply["receipt"])

    assert "its model is 'one' " in (other := refusal(await replay("two", one)))
    assert "this model is 'two' " in other
    assert "its adapter is none" in refusal(await replay("tuned", one))
    assert "its adapter is 'dddddddddddddddd'" in refusal(await replay("one", tuned))
    assert "its chat template is" in refusal(await replay("dated", one))
    assert (await replay("tuned", tuned)).json()["choices"] == tuned["choices"]
    assert one["system_fingerprint"] != tuned["system_fingerprint"]
    assert (await replay("one", one, "key-f")).status_code == 403
    assert "this model is 'two' " in refusal(await replay("", one, "key-f"))


async def set_workers(bench, field, *values):
    for worker, value in zip(bench.decode, values, strict=True):
        setattr(worker.info, field, value)
    await bench.until(lambda: sorted(getattr(it, field) for it in bench.rows()) == sorted(values))


async def test_only_workers_of_the_receipts_numerics_answer_it(bench):
    await start_agents(bench, decode=2, failover_wait=0.1)
    body = body_of(CHAT)
    body["receipt"] = (await bench.http.post(CHAT, json=body)).json()["receipt"]
    await set_workers(bench, "numerics", "neon", "avx2")
    before = len(bench.decode[0].requests)

    for _ in range(3):
        assert (await bench.http.post(CHAT, json=body)).status_code == 200
    bench.decode[1].cues.extend([Cue(UnavailableError("lost"), 0)] * 3)
    assert (await bench.http.post(CHAT, json=body)).status_code == 503
    assert len(bench.decode[0].requests) == before

    await set_workers(bench, "numerics", "neon", "neon")
    cause = refusal(await bench.http.post(CHAT, json=body))
    assert "its numerics are 'avx2', and here they are 'neon'" in cause


async def test_choices_from_unlike_workers_get_a_receipt_that_says_so(bench):
    await start_agents(bench, decode=2)
    await set_workers(bench, "numerics", "neon", "avx2")
    body = body_of(CHAT, n=4)

    receipt = (await bench.http.post(CHAT, json=body)).json()["receipt"]

    assert all(worker.requests for worker in bench.decode)
    assert Receipt.parse(receipt).numerics == "mixed"
    assert "unlike workers" in refusal(
        await bench.http.post(CHAT, json=body | {"receipt": receipt})
    )


async def test_an_answer_that_moved_to_other_numerics_says_so_when_it_is_resumed_too(bench):
    await start_agents(bench, decode=2)
    await set_workers(bench, "numerics", "neon", "avx2")
    await set_workers(bench, "active_requests", 0, 9)
    bench.decode[0].cues.append(Cue(UnavailableError("lost"), 1))
    request = pb.GenerateRequest(text="Hello", max_tokens=10)

    async with open_channel(bench.server.address) as channel:
        stub = InferenceServiceStub(channel)
        *events, moved = [it async for it in stub.Generate(request)]
        deltas = [it.delta for it in events[:3]]
        request.resume.CopyFrom([it.resume for it in deltas if it.HasField("resume")][-1])
        request.resume.token_ids.extend(token for it in deltas for token in it.token_ids)
        *_, resumed = [it async for it in stub.Generate(request)]

    assert moved.summary.stats.migrations == 1
    assert {Receipt.parse(it.summary.receipt).numerics for it in (moved, resumed)} == {"mixed"}


async def test_the_context_that_bounded_an_answer_is_restored_and_never_raised(agent_bench):
    bench, body = agent_bench, {"prompt": [101] * 10, "max_tokens": -1}
    short, bench.decode[0].says = bench.decode[0].says, None

    async def ask(**fields):
        return await bench.http.post(COMPLETIONS, json=body | fields)

    await set_workers(bench, "context_length", 40)
    first = (await ask()).json()
    await set_workers(bench, "context_length", 60)
    again = (await ask(receipt=first["receipt"])).json()
    assert again["choices"] == first["choices"] and again["usage"]["completion_tokens"] == 30
    forged = str(replace(Receipt.parse(first["receipt"]), context=10**6))
    assert "which is 60 here and was 1000000" in refusal(await ask(receipt=forged))
    assert bench.decode[0].requests[-1].max_tokens == 50

    await set_workers(bench, "context_length", 30)
    assert "which is 30 here and was 40" in refusal(await ask(receipt=first["receipt"]))
    streamed = events_of(await ask(receipt=first["receipt"], stream=True))
    assert streamed[-1]["error"]["code"] == "receipt_mismatch"
    bench.decode[0].says = short  # an answer that ends before the context does
    assert (await ask(receipt=first["receipt"])).status_code == 200


async def test_a_batch_line_with_a_receipt_is_given_no_seed_of_its_own(agent_bench):
    body = body_of(CHAT)
    first = (await agent_bench.http.post(CHAT, json=body)).json()

    sent = body_to_send(BatchLine("a", CHAT, body | {"receipt": first["receipt"]}))

    assert (await agent_bench.http.post(CHAT, content=sent)).json()["seed"] == first["seed"]
