"""Responses that decode workers keep, and the requests that point to them."""

import asyncio
import json
import random

import openai
import pytest

from kvrelay.core import limits
from kvrelay.decode.responses import _path, _Trie
from tests.gateway.conftest import Bench
from tests.http.bodies import HELLO
from tests.support.scripted_agent import CALLS, SCHEMA, THOUGHT, prompt_of, say, start_agents
from tests.support.scripted_worker import Cue

MORE = {"role": "user", "content": "More"}
TOOLS = [{"type": "function", "name": "weather", "parameters": SCHEMA}]


async def create(bench, **fields):
    reply = await bench.http.post("/v1/responses", json={"input": "hi", **fields})
    assert reply.status_code == 200, reply.text
    return reply.json()


async def is_kept(bench, response):
    return (await bench.http.get(f"/v1/responses/{response['id']}")).status_code == 200


def stored(bench, metric="kvrelay_stored_response_bytes"):
    return [worker.server.registry.get_sample_value(metric) for worker in bench.decode]


async def test_a_pointer_gives_the_prompt_that_the_whole_conversation_gives(agent):
    say(agent, f"{THOUGHT}Wait.{CALLS}")
    ask = {"model": "any", "tools": TOOLS}
    async with agent.openai.responses.stream(input=HELLO, instructions="Once", **ask) as stream:
        first = await stream.get_final_response()
    output = [item.to_dict() for item in first.output]
    results = [
        {"type": "function_call_output", "call_id": call["call_id"], "output": "Wet"}
        for call in output[2:]
    ]
    await create(agent, input=[*HELLO, *output, *results], store=False, **ask)
    whole = prompt_of(agent)
    assert first.store and "Look it up." in whole and "Oslo" in whole

    for kind in {"type": "item_reference"}, {}:
        references = [kind | {"id": item.id} for item in first.output]
        await create(agent, input=[*HELLO, *references, *results], **ask)
        assert prompt_of(agent) == whole
    second = await create(agent, input=results, previous_response_id=first.id, **ask)
    assert (prompt_of(agent), second["previous_response_id"]) == (whole, first.id)


async def test_a_response_is_read_and_deleted_through_any_gateway(bench):
    await start_agents(bench, decode=2)
    other = Bench(bench.bundle, bench._stack)
    other.decode = bench.decode
    await start_agents(other, decode=0)
    first = await create(bench, instructions="Be brief", metadata={"a": "b"}, tools=TOOLS)
    second = await create(other, previous_response_id=first["id"])
    assert (await other.http.get(f"/v1/responses/{first['id']}")).json() == first
    assert sorted(stored(bench, "kvrelay_stored_responses")) == [0, 2]

    await other.openai.responses.delete(first["id"])
    responses, item = bench.openai.responses, {"id": first["output"][0]["id"]}
    for gone in (
        responses.retrieve(first["id"]),
        responses.delete(first["id"]),
        responses.retrieve("resp_1"),
        responses.create(model="any", input="a", previous_response_id=first["id"], stream=True),
        responses.create(model="any", input=[item]),
        responses.create(model="any", input=[{"id": second["output"][0]["id"][:-2] + "09"}]),
    ):
        with pytest.raises(openai.NotFoundError, match=r"was not found.*whole conversation"):
            await gone
    await responses.delete(second["id"])
    assert stored(bench) == [0, 0]


async def test_ids_are_secret_whatever_the_client_chooses(agent):
    agent.http.headers["x-request-id"] = "mine"
    one, two, unstored = [await create(agent, seed=1, store=store) for store in (None, True, False)]
    assert len({id for it in (one, two) for id in (it["id"], it["output"][0]["id"])}) == 4
    assert [await is_kept(agent, it) for it in (one, two, unstored)] == [True, True, False]


@pytest.mark.parametrize("pointer", ["previous_response_id", "item_reference"])
async def test_a_long_conversation_takes_linear_memory(agent, pointer):
    history, last, sizes = [], {}, []
    for turn in range(12):
        # The note makes an item large, and the model does not see it.
        asked = {"role": "user", "content": f"{turn}", "note": "x" * 10_000}
        if pointer == "item_reference":
            last = await create(agent, input=[*history, asked])
            history += [asked, {"id": last["output"][0]["id"]}]
        else:
            last = await create(agent, input=[asked], previous_response_id=last.get("id"))
        sizes += stored(agent)
    assert sizes[-1] < 12.1 * sizes[0]
    assert prompt_of(agent).count("Fine.") == 11


async def test_a_chain_keeps_its_start_when_the_oldest_responses_leave(agent, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STORED_BYTES", 12_000)
    first = last = await create(agent, input="The start")
    for _ in range(8):
        last = await create(agent, previous_response_id=last["id"])
    assert not await is_kept(agent, first) and stored(agent)[0] <= 12_000
    assert prompt_of(agent).startswith("user: The start")


async def test_a_response_leaves_when_it_has_gone_unused(agent, monkeypatch):
    used = await create(agent)
    monkeypatch.setattr(limits, "MAX_STORED_SECONDS", 0)
    assert await is_kept(agent, used)  # which starts its time again
    await agent.until(lambda: stored(agent) == [0])
    assert not await is_kept(agent, used)


@pytest.mark.parametrize("limit", ["MAX_STORED_BYTES", "MAX_STORED_CONVERSATION_BYTES"])
async def test_an_answer_that_cannot_be_stored_is_still_given(agent, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 100)
    response = await create(agent)
    assert (response["store"], response["output"][0]["content"][0]["text"]) == (False, "Fine.")
    assert (agent.metric("unstored_responses_total"), stored(agent)) == (1, [0])


async def test_references_cannot_multiply_a_small_request(agent, monkeypatch):
    reference = {"id": (await create(agent))["output"][0]["id"]}
    monkeypatch.setattr(limits, "MAX_REFERENCED_BYTES", 1000)
    refusal = await agent.http.post("/v1/responses", json={"input": [reference] * 10})
    assert "bytes of referenced items; the limit is 1000" in refusal.json()["error"]["message"]


async def test_what_a_client_got_before_it_hung_up_can_be_referred_to(agent):
    agent.decode[0].cues.append(Cue(asyncio.Event(), 1))
    async with agent.http.stream(
        "POST", "/v1/responses", json={"input": "a", "stream": True}
    ) as got:
        async for line in got.aiter_lines():
            if '"delta":' in line:
                break
    delta = json.loads(line[6:])
    await agent.until(lambda: stored(agent) != [0])
    await create(agent, input=[*HELLO, {"id": delta["item_id"]}, MORE])
    assert f"assistant: {delta['delta']}\nuser: More" in prompt_of(agent)


async def test_a_page_may_delete_a_response(bench):
    await start_agents(bench, cors_origins=("https://ours.example",))
    asking = {"origin": "https://ours.example", "access-control-request-method": "DELETE"}
    assert (await bench.http.options("/v1/responses/resp_1", headers=asking)).status_code == 200


def test_the_trie_gives_back_what_it_holds_and_frees_all_of_it():
    draw, trie, held = random.Random(1), _Trie(), []
    for _ in range(1000):
        if held and draw.random() < 0.5:
            node, items = held.pop(draw.randrange(len(held)))
            assert _path(node) == items
            trie.release(node)
        else:
            items = draw.choices([b"a", b"bb", b""], k=draw.randint(0, 5))
            held.append((trie.hold(items), items))
    for node, _ in held:
        trie.release(node)
    assert not any(vars(trie).values())


async def test_a_real_worker_gives_the_same_answer_through_a_pointer(stack):
    await stack.start()
    ask = {"model": "any", "max_output_tokens": 4, "extra_body": {"seed": 1}}
    first = await stack.sdk.responses.create(input=HELLO, **ask)
    whole = await stack.sdk.responses.create(input=[*HELLO, *first.output, MORE], **ask)
    short = await stack.sdk.responses.create(input=[MORE], previous_response_id=first.id, **ask)
    assert short.output_text == whole.output_text
    assert short.usage.input_tokens == whole.usage.input_tokens
