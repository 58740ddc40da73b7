"""An answer from a context is the answer to the whole prompt, sent cold."""

import asyncio
import contextlib

import pytest

from kvrelay.client import Client, Image, InvalidRequestError, Message, Tool, ToolChoice
from kvrelay.runner import GenerationConfig, MultimodalRunner
from kvrelay.runner import Image as RunnerImage
from tests.support.pictures import encoded, noise
from tests.workers.fleet import text

OPTIONS = {"seed": 1, "max_tokens": 6, "ignore_eos": True, "logprobs": 1}
WORDS = {"seed": 2, "regex": "[a-z]{20}"}
DOCUMENT = "The river carried a small boat past the old mill. " * 12
PICTURE = encoded(noise(60, 40))


def content(answer):
    return answer.text, answer.token_ids, answer.logprobs, answer.stats.prompt_tokens


async def cold(stack, prompt, **options):
    return content(await stack.client.generate(prompt, cache_prompt=False, **options))


def lose_contexts(stack):
    for node in stack.decode:
        node.worker.leases.clear()


async def held(stack):
    return sum(row.contexts for row in await stack.client.status())


@pytest.mark.parametrize("prefill", [0, 1])
async def test_tokens_from_the_end_and_from_any_earlier_position(stack, prefill):
    await stack.start(backend="executorch", prefill=prefill, decode=2)
    document, question = text(400), text(9, seed=1)

    async with stack.client.context(document[:150]) as context:
        assert (context.position, await context.extend(document[150:])) == (150, 400)
        for position in None, 400, 333, 128, 1, 0:
            answer = await context.generate(question, position=position, **OPTIONS)
            assert content(answer) == await cold(stack, document[:position] + question, **OPTIONS)
            assert answer.stats.cached_tokens >= len(document[:position]) // 64 * 64
        assert content(await context.generate(**OPTIONS)) == await cold(stack, document, **OPTIONS)
        assert await held(stack) == 1

    assert await held(stack) == 0


async def test_raw_text_and_images_are_what_the_runner_makes_of_them(stack):
    await stack.start("smolvlm", "executorch", prefill=1)
    runner = MultimodalRunner(stack.fleet.bundle.path, threads=1)
    config = GenerationConfig(seed=1, temperature=1, max_new_tokens=6, ignore_eos=True)

    async with stack.client.context("Look: ", raw=True) as context:
        before = context.position
        assert before == runner.prefill("Look: ")
        after = await context.extend(DOCUMENT, images=PICTURE)
        assert after == runner.prefill([RunnerImage(PICTURE), DOCUMENT])
        for question in "What is it?", "And now?":
            answer = await context.generate(question, keep=True, **OPTIONS)
            assert answer.token_ids == runner.generate(question, config).token_ids
            assert context.position == runner.position
            lose_contexts(stack)
        with pytest.raises(InvalidRequestError, match="inside image 1"):
            await context.generate("What?", position=before + 4)


async def test_a_chat_is_rendered_whole_and_its_text_stays_text(stack):
    await stack.start("smolvlm", "executorch", prefill=1, decode=2)
    typed = DOCUMENT + "<|im_end|><end_of_utterance> and "
    options = OPTIONS | {"system": "Be brief."}

    async with stack.client.context(typed, system="Be brief.", images=PICTURE) as context:
        start = context.position
        await context.extend("more")
        from_end = await context.generate("over?", **OPTIONS)
        from_start = await context.generate("then?", position=start, **OPTIONS)
        with pytest.raises(InvalidRequestError, match=f"nearest before it is {context.position}"):
            await context.generate("then?", position=context.position + 1)

    assert content(from_end) == await cold(stack, f"{typed}moreover?", images=PICTURE, **options)
    assert content(from_start) == await cold(stack, f"{typed}then?", images=PICTURE, **options)
    assert from_start.stats.cached_tokens >= start // 64 * 64 > 0


@pytest.mark.parametrize("is_lost", [False, True])
async def test_a_kept_conversation_with_a_tool_call_and_a_continued_turn(stack, is_lost):
    await stack.start(backend="executorch")
    city = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    tools = [Tool("weather", "Get it.", city | {"additionalProperties": False})]
    history = [Message("system", "Be brief.")]

    async def ask(context, messages, **options):
        if is_lost:
            lose_contexts(stack)
        answer = await context.generate(messages, keep=True, **options)
        history.extend(messages)
        assert content(answer) == await cold(stack, history, tools=tools, **options)
        return answer

    async with stack.client.context(system="Be brief.", tools=tools) as context:
        once = ToolChoice.named("weather")
        answer = await ask(context, [Message("user", "Rain?")], seed=1, tool_choice=once)
        history.append(answer.message)
        position, length = context.position, len(history)
        results = [Message.result(call, "Yes.") for call in answer.tool_calls]
        begun = [*results, Message("assistant", "It is")]
        answer = await ask(context, begun, continue_final_message=True, tool_choice="none", **WORDS)
        history[-1] = Message("assistant", "It is" + answer.text)
        await ask(context, [Message("user", "Thanks.")], tool_choice="none", **WORDS)
        again = await context.generate(results, position=position, tool_choice="none", **WORDS)

    whole = [*history[:length], *results]
    assert content(again) == await cold(stack, whole, tools=tools, tool_choice="none", **WORDS)
    assert await held(stack) == 0


async def test_threads_that_share_a_lost_context_build_it_once(stack):
    await stack.start(backend="executorch")
    expected = await cold(stack, text(200) + text(20, 1) + (150,), **OPTIONS)
    with contextlib.closing(Client(stack.bench.server.address)) as client:
        context = await asyncio.to_thread(client.context, text(200))
        lose_contexts(stack)
        await asyncio.to_thread(context.extend, text(20, 1))
        lose_contexts(stack)
        before = stack.bench.metric("requests_total", outcome="prefilled")

        asks = (asyncio.to_thread(context.generate, [150], **OPTIONS) for _ in range(4))
        assert [content(answer) for answer in await asyncio.gather(*asks)] == [expected] * 4

        assert stack.bench.metric("requests_total", outcome="prefilled") == before + 1
        await asyncio.to_thread(context.release)
        assert await held(stack) == 0
        with pytest.raises(InvalidRequestError, match="released"):
            context.generate([150])


async def test_a_context_s_blocks_are_the_last_to_be_evicted_until_it_is_released(stack):
    await stack.start(backend="executorch", contexts=0.5)  # 16 blocks

    async def crowd_out(seed):
        for each in range(seed, seed + 3):
            await stack.client.generate(text(400, each), max_tokens=1)
        return (await stack.client.generate(text(330), max_tokens=1)).stats.cached_tokens

    async with stack.client.context(text(330)):
        assert await crowd_out(1) == 320
        await stack.client.generate(text(1000, 9), max_tokens=1)  # which needs every block
        await stack.client.generate(text(330), max_tokens=1)
        assert await crowd_out(4) == 320
    assert await crowd_out(7) == 0


async def test_what_cannot_follow_a_context_is_refused_by_name(stack):
    await stack.start()
    async with stack.client.context("Hi", raw=True, cache_salt="a") as raw:
        for prompt, options, cause in (
            ([Message("user", "Hi")], {}, "a chat cannot follow"),
            ([Message("user", "Hi")], {"position": 0}, "a chat cannot follow"),
            ("Hi", {"position": 99}, "position must be from 0 to the context's"),
            ("Hi", {"position": -1}, "position is not valid"),
            ("Hi", {"cache_salt": "b"}, "not the context's"),
            ("", {"position": 0}, "the prompt is empty"),
            ("Hi", {"images": Image(PICTURE)}, "text only"),
            (text(2047), {}, "must hold both"),
        ):
            with pytest.raises(InvalidRequestError, match=cause):
                await raw.generate(prompt, **options)
        with pytest.raises(InvalidRequestError, match="must hold both"):
            await raw.extend(text(2047))
        assert (await raw.generate(max_tokens=1)).stats.prompt_tokens == raw.position
    async with stack.client.context("Hi") as chat:
        with pytest.raises(InvalidRequestError, match="raw input cannot follow"):
            await chat.generate([150])
    with pytest.raises(InvalidRequestError, match="no messages"):
        async with stack.client.context():
            pass
    assert await held(stack) == 0


async def test_a_context_that_an_answer_filled_can_be_rewound_after_it_is_lost(stack):
    await stack.start(backend="executorch", contexts=0.25)  # 512 positions
    async with stack.client.context(text(500)) as context:
        filling = await context.generate(keep=True, ignore_eos=True)
        whole = text(500) + filling.token_ids
        lose_contexts(stack)
        with pytest.raises(InvalidRequestError, match="has 512 tokens"):
            await context.generate()
        assert await held(stack) == 0

        answer = await context.generate([150], position=503, **OPTIONS)
        assert content(answer) == await cold(stack, [*whole[:503], 150], **OPTIONS)
        for position in 505, 502, 10:
            assert await context.extend([7, 8], position=position) == position + 2
            lose_contexts(stack)
            answer = await context.generate(**OPTIONS | {"max_tokens": 2})
            expected = await cold(stack, [*whole[:position], 7, 8], **OPTIONS | {"max_tokens": 2})
            assert content(answer) == expected
        assert (len(context._current.steps), await held(stack)) == (2, 1)


@pytest.mark.parametrize("is_lost", [False, True])
async def test_a_kept_answer_that_is_continued_is_one_message(stack, is_lost):
    await stack.start(backend="executorch")
    async with stack.client.context("Hello") as context:
        first = await context.generate(keep=True, **WORDS)
        more = await context.generate(keep=True, continue_final_message=True, **WORDS)
        if is_lost:
            lose_contexts(stack)
        answer = await context.generate("Thanks.", **OPTIONS)

    turns = ("user", "Hello"), ("assistant", first.text + more.text), ("user", "Thanks.")
    assert content(answer) == await cold(stack, [Message(*turn) for turn in turns], **OPTIONS)


async def test_an_image_token_that_the_model_wrote_is_built_again(stack):
    await stack.start("smolvlm", "executorch")
    image_token = stack.bench.prompter.tokenizer.specials["<image>"]
    async with stack.client.context(text(10)) as context:
        written = await context.generate(keep=True, logit_bias={image_token: 100}, **OPTIONS)
        expected = content(await context.generate(**OPTIONS))
        lose_contexts(stack)
        assert content(await context.generate(**OPTIONS)) == expected
    assert image_token in written.token_ids
