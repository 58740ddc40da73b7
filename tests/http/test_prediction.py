"""OpenAI's predicted outputs, through its own SDK."""

from functools import partial

import openai
import pytest

from kvrelay.core import limits
from kvrelay.prompt.prompter import Prompter
from tests.support.drafts import fix_costs, words_of


@pytest.fixture
def fields(bundle_of):
    prompter = Prompter.from_bundle(bundle_of("smolvlm"))
    words = words_of(prompter.tokenizer, prompter.vocab_size)
    fields = {"model": "any", "seed": 1, "temperature": 2, "max_tokens": 80, "logit_bias": words}
    return fields | {"messages": [{"role": "user", "content": "Hi"}]}


async def test_a_prediction_is_text_or_parts_and_its_tokens_are_counted(stack, fields):
    await stack.start("smolvlm", "executorch")
    fix_costs(stack.decode[0].engine)  # on a busy machine, measured ones can rule out every draft
    ask = partial(stack.sdk.chat.completions.create, **fields)
    plain = await ask()
    text = plain.choices[0].message.content
    assert plain.usage.completion_tokens_details.accepted_prediction_tokens is None
    for content in text, [{"type": "text", "text": part} for part in (text[:9], text[9:])]:
        answer = await ask(prediction={"type": "content", "content": content})
        details = answer.usage.completion_tokens_details
        assert (answer.choices, answer.usage.total_tokens) == (
            plain.choices,
            plain.usage.total_tokens,
        )
        assert details.accepted_prediction_tokens > details.rejected_prediction_tokens >= 0


def test_only_its_size_can_have_a_prediction_refused(sdk, fields):
    ask = partial(sdk.chat.completions.create, **fields)
    for odd in 7, {"type": "other"}, {"content": [None, {"text": 1}]}:
        assert ask(prediction=odd).usage.completion_tokens == 80
    with pytest.raises(openai.BadRequestError, match="the prediction has 1000001 characters"):
        ask(prediction={"type": "content", "content": "a" * (limits.MAX_PREDICTION_CHARACTERS + 1)})
