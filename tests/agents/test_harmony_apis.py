"""Harmony through every interface: on scripted workers, and on a tiny model across the split."""

import json
import shutil
from contextlib import AsyncExitStack

import pytest
from tokenizers import Tokenizer

from kvrelay.client import Message, Tool
from kvrelay.core.job import Job, Prompt
from kvrelay.core.sampling import Sampling
from kvrelay.engine.engine import Engine
from kvrelay.engine.settings import EngineSettings
from kvrelay.prompt.prompter import Prompter
from kvrelay.runner import GenerationConfig, TextLLMRunner
from tests.agents import answers
from tests.agents.test_harmony import ANALYSIS, COMMENTARY, FINAL, GPT_OSS, NEXT, assert_is_sound
from tests.gateway.conftest import Bench
from tests.prompt.text_families import write_json
from tests.resume.test_points import CHAT, TOOL, events_of, point_after, without
from tests.support.anthropic_sdk import ask
from tests.support.scripted_agent import SCHEMA, start_agents
from tests.support.stack import Stack
from tests.support.tiny_tokenizers import LLAMA3_SPECIALS

pytestmark = pytest.mark.slow
each_way = pytest.mark.parametrize("streamed", [False, True])

BEFORE_THE_CALL = f"{ANALYSIS}Look it up.{NEXT}{COMMENTARY}One moment.{NEXT}"
ARGUMENTS = '{"city": "Köln"}'
CALLING = (
    f"{BEFORE_THE_CALL}<|channel|>commentary to=functions.weather <|constrain|>json"
    f"<|message|>{ARGUMENTS}<|call|>"
)
ANSWERING = f"{ANALYSIS}So.{NEXT}{FINAL}It is wet.<|return|>"
# What the second turn's prompt ends with, whichever API brought the history.
HISTORY = (
    f"<|start|>user<|message|>Weather?{NEXT}{BEFORE_THE_CALL} to=functions.weather"
    f"<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>"
    f'<|start|>functions.weather to=assistant{COMMENTARY}"Sleet"{NEXT}'
)
_LISTED_ENDS = ("<|return|>", "<|end|>")
QUESTION = {"role": "user", "content": "Weather?"}
FUNCTION = {"name": "weather", "parameters": SCHEMA}


@pytest.fixture(scope="module")
def bundle(model_of, exported, tmp_path_factory):
    """A tiny random model whose spare special tokens are renamed to Harmony's."""
    source = shutil.copytree(model_of("llama3"), tmp_path_factory.mktemp("harmony") / "model")
    for path in source.glob("*.json"):
        text = path.read_text()
        for old, new in zip(LLAMA3_SPECIALS[2:], GPT_OSS.specials, strict=False):
            text = text.replace(old, new)
        path.write_text(text)
    # A config that lists <|end|> as an EOS must not end an answer at its reasoning.
    ends = map(Tokenizer.from_file(str(source / "tokenizer.json")).token_to_id, _LISTED_ENDS)
    write_json(source, generation_config={"eos_token_id": list(ends)})
    (source / "chat_template.jinja").write_text(GPT_OSS.template)
    return exported(source)


@pytest.fixture
async def bench(bundle):
    async with AsyncExitStack() as exits:
        bench = Bench(bundle, exits)
        await start_agents(bench, template=None)
        say(bench, CALLING)
        yield bench
        await bench.until_idle()


def say(bench, text):
    bench.decode[0].says = bench.prompter.tokenizer.encode(text, bos=0)


def last_prompt(bench):
    request = bench.decode[0].requests[-1]
    return b"".join(map(bench.prompter.tokenizer.token_bytes, request.prompt.token_ids)).decode()


async def test_grpc(bench):
    history, tools = [Message("user", "Weather?")], [Tool("weather", "", SCHEMA)]
    answer = await bench.client.generate(history, tools=tools, seed=1)
    (call,) = answer.tool_calls
    assert (answer.reasoning, answer.text) == ("Look it up.", "One moment.")
    assert (answer.finish_reason, call.name, call.arguments) == ("tool_calls", "weather", ARGUMENTS)

    say(bench, ANSWERING)
    last = await bench.client.generate(
        [*history, answer.message, Message.result(call, "Sleet")], tools=tools
    )
    assert (last.reasoning, last.text, last.finish_reason) == ("So.", "It is wet.", "stop")
    assert last_prompt(bench).endswith(HISTORY)


@each_way
async def test_chat_completions(bench, streamed):
    async def turn(*messages):
        tools = [{"type": "function", "function": FUNCTION}]
        fields = {"model": "any", "messages": messages, "tools": tools}
        if not streamed:
            return (await bench.openai.chat.completions.create(**fields)).choices[0]
        async with bench.openai.chat.completions.stream(**fields) as stream:
            return (await stream.get_final_completion()).choices[0]

    first = await turn(QUESTION)
    (call,) = first.message.tool_calls
    assert (first.message.reasoning_content, first.message.content) == (
        "Look it up.",
        "One moment.",
    )
    assert (first.finish_reason, call.function.arguments) == ("tool_calls", ARGUMENTS)

    say(bench, ANSWERING)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sleet"}
    last = await turn(
        {"role": "developer", "content": "Be brief."}, QUESTION, first.message, result
    )
    assert (last.finish_reason, last.message.content) == ("stop", "It is wet.")
    assert last_prompt(bench).endswith(HISTORY)
    assert "<|start|>developer<|message|>Be brief." in last_prompt(bench)


@each_way
async def test_responses(bench, streamed):
    async def turn(*items):
        fields = {"model": "any", "input": items, "tools": [{"type": "function", **FUNCTION}]}
        if not streamed:
            return await bench.openai.responses.create(**fields, reasoning={"effort": "high"})
        async with bench.openai.responses.stream(**fields, reasoning={"effort": "high"}) as stream:
            return await stream.get_final_response()

    first = await turn(QUESTION)
    thought, _, call = first.output
    assert (thought.content[0].text, first.output_text) == ("Look it up.", "One moment.")
    assert (call.name, call.arguments) == ("weather", ARGUMENTS)

    say(bench, ANSWERING)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sleet"}
    assert (await turn(QUESTION, *first.output, result)).output_text == "It is wet."
    assert last_prompt(bench).endswith(HISTORY)
    assert "Reasoning: high" in last_prompt(bench)


@each_way
async def test_anthropic_messages(bench, streamed):
    fields = {"tools": [{"name": "weather", "input_schema": SCHEMA}], "max_tokens": 2000}
    fields["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    first = await ask(bench.anthropic, streamed, messages=[QUESTION], **fields)
    thought, text, call = first.content
    assert (thought.thinking, text.text) == ("Look it up.", "One moment.")
    assert (first.stop_reason, call.input) == ("tool_use", json.loads(ARGUMENTS))

    say(bench, ANSWERING)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sleet"}
    messages = [QUESTION, first.to_param(), {"role": "user", "content": [result]}]
    last = await ask(bench.anthropic, streamed, messages=messages, **fields)
    assert (last.stop_reason, last.content[-1].text) == ("end_turn", "It is wet.")
    assert last_prompt(bench).endswith(HISTORY)


async def test_a_real_engine_goes_on_alike_from_any_token_across_the_split(bundle):
    """The random model knows no Harmony, so every header here is the decode worker's doing."""
    fields = {
        "chat": CHAT | {"tools": [TOOL]},
        "tool_choice": {"mode": "TOOL_MODE_REQUIRED"},
        "reasoning_budget": 4,
        "sampling": {"seed": 1, "logit_bias": favouring_reasoning(bundle)},
    }
    async with AsyncExitStack() as exits:
        stack = Stack(lambda *_: bundle, exits)
        await stack.start(prefill=1)
        deltas, summary = await events_of(stack.stub, **fields)
        assert summary.stats.kv_bytes and summary.usage.reasoning_tokens == 4
        assert [call.name for call in summary.tool_calls] == ["weather"]
        assert not any(delta.text for delta in deltas)
        for count in range(1, len(deltas), 2):
            rest, end = await events_of(stack.stub, **fields, resume=point_after(deltas[:count]))
            assert [without(it, "resume") for it in rest] == [
                without(it, "resume") for it in deltas[count:]
            ]
            assert end.tool_calls == summary.tool_calls


def favouring_reasoning(bundle):
    """Of the tokens that a header allows, those of the analysis channel's win."""
    tokenizer = Prompter.from_bundle(bundle).tokenizer
    channel, name, *_, message = tokenizer.encode(ANALYSIS, bos=0)
    return dict.fromkeys((channel, name, message), 30)


def test_a_runner_gives_reasoning_between_think_tags_and_no_header(bundle):
    runner, request = TextLLMRunner(bundle.path), answers.ask()
    specials, with_both = runner.prompter.tokenizer.specials, 0
    bias = {specials["<|end|>"]: 15.0, specials["<|return|>"]: 15.0}
    for seed in range(12):
        config = GenerationConfig(max_new_tokens=300, temperature=5, seed=seed, logit_bias=bias)
        inline = runner.generate(request.input, config)
        apart = answers.read(runner.prompter, request, inline.token_ids)
        assert_is_sound(runner.prompter, apart)
        if apart.reasoning and apart.text:
            thought, _, text = inline.text.removeprefix("<think>").partition("</think>\n\n")
            assert (thought.strip(), text) == (apart.reasoning, apart.text)
            with_both += 1
    assert with_both


def test_a_shared_message_hits_the_cache_though_its_end_is_no_eos(model_of, exported, tmp_path):
    """Past a sliding window, a hit needs a checkpoint, and those follow the ends of messages."""
    source = shutil.copytree(model_of("gpt_oss"), tmp_path / "model")
    for path in source.glob("tokenizer*.json"):
        path.write_text(path.read_text().replace("<|im_start|>", "<|end|>"))
    (source / "chat_template.jinja").write_text(GPT_OSS.template)
    bundle = exported(source, "eager")
    end = Prompter.from_bundle(bundle).tokenizer.specials["<|end|>"]
    engine = Engine.load(bundle, EngineSettings(chunk_size=16, speculate=False))
    for question in 7, 8:
        prompt = Prompt((*[5] * 130, end, *[question] * 330))
        list(engine.generate(Job(prompt, Sampling(seed=0), 1)))
    assert engine.cache.cached_positions == 128
