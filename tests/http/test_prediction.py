"""OpenAI's predicted outputs, through its own SDK."""

import openai
import pytest

from kvrelay.core import limits
from kvrelay.prompt.prompter import Prompter
from tests.support.drafts import words_of


@pytest.fixture
def ask(sdk, bundle_of):
    prompter = Prompter.from_bundle(bundle_of("smolvlm"))
    words = words_of(prompter.tokenizer, prompter.vocab_size)
    fields = {"model": "any", "seed": 1, "temperature": 2, "max_tokens": 80, "logit_bias": words}
    messages = [{"role": "user", "content": "Hi"}]
    return lambda **more: sdk.chat.completions.create(messages=messages, **fields, **more)


def test_a_prediction_is_text_or_parts_and_its_tokens_are_counted(ask):
    plain = ask()
    text = plain.choices[0].message.content
    assert plain.usage.completion_tokens_details.accepted_prediction_tokens is None
    for content in text, [{"type": "text", "text": part} for part in (text[:9], text[9:])]:
        answer = ask(prediction={"type": "content", "content": content})
        details = answer.usage.completion_tokens_details
        assert (answer.choices, answer.usage.total_tokens) == (
            plain.choices,
            plain.usage.total_tokens,
        )
        assert details.accepted_prediction_tokens > details.rejected_prediction_tokens >= 0


def test_only_its_size_can_have_a_prediction_refused(ask):
    for odd in 7, {"type": "other"}, {"content": [None, {"text": 1}]}:
        assert ask(prediction=odd).usage.completion_tokens == 80
    with pytest.raises(openai.BadRequestError, match="the prediction has 1000001 characters"):
        ask(prediction={"type": "content", "content": "a" * (limits.MAX_PREDICTION_CHARACTERS + 1)})
