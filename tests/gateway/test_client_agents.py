"""The Python client and the example of an agent, against a worker that says what a test chooses."""

import asyncio
import runpy
from pathlib import Path

from kvrelay.client import Client, Message, Tool
from tests.support.scripted_agent import CALLS, SCHEMA, THOUGHT, prompt_of, say, start_thinker

EXAMPLE = Path(__file__).parents[2] / "examples/agent.py"
TOOLS = [Tool("weather", "Looks it up.", SCHEMA)]


async def test_an_answer_with_calls_goes_back_as_history(bench):
    await start_thinker(bench)
    client, history = bench.client, [Message("user", "Weather?")]
    say(bench, f"{THOUGHT}One moment.{CALLS}")
    async with client.stream(history, tools=TOOLS) as stream:
        pieces = [piece async for delta in stream for piece in delta.tool_calls]
    answer = stream.answer
    assert (answer.reasoning, answer.text) == ("Look it up.", "One moment.")
    assert answer.finish_reason == "tool_calls" and answer.stats.reasoning_tokens
    assert [call.input for call in answer.tool_calls] == [{"city": "Köln"}, {"city": "Oslo"}]
    for index, call in enumerate(answer.tool_calls):
        own = [piece for piece in pieces if piece.call_index == index]
        assert (own[0].id, own[0].name) == (call.id, "weather")
        assert "".join(piece.arguments for piece in own) == call.arguments

    history += [answer.message, *(Message.result(call, "Sleet") for call in answer.tool_calls)]
    say(bench, f"{THOUGHT}Wet. Very.")
    answer = await client.generate(history, tools=TOOLS, inline_reasoning=True, stop=" Very")
    assert (answer.text, answer.stop_string) == (f"{THOUGHT}Wet.", " Very")
    ids = await client.tokenize(history, tools=TOOLS)
    prompt = await client.detokenize(ids, skip_special_tokens=True)
    assert prompt == prompt_of(bench)
    assert all(said in prompt for said in ("Looks it up.", "Look it up.", "Oslo", "Sleet"))
    info = await client.model_info()
    assert info.reasons and info.tool_format


async def test_the_example_runs_a_call_and_sends_its_result(bench, monkeypatch):
    await start_thinker(bench)
    call = '<tool_call>\n{"name": "get_price", "arguments": {"item": "chair"}}\n</tool_call>'
    turns, generate = iter([call, "It is dear."]), Client.generate

    def next_turn(*arguments, **options):
        say(bench, next(turns))
        return generate(*arguments, **options)

    monkeypatch.setattr(Client, "generate", next_turn)
    solve = runpy.run_path(str(EXAMPLE))["solve"]
    with Client(bench.server.address) as client:
        assert await asyncio.to_thread(solve, client, "A chair?") == "It is dear."
    assert '"price_in_dollars": 120' in prompt_of(bench)
