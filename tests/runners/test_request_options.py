"""The runners take a cluster's options for where an answer starts and ends."""

import pytest

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.request import Request
from kvrelay.runner import Chat, GenerationConfig, Image, Message
from tests.runners.cases import PROMPT, greedy
from tests.support.pictures import encoded, quadrants


def test_a_stop_token_waits_for_min_tokens(runner_of):
    config = greedy(9, stop_token_ids=[70.0], logit_bias={70: 100}, min_tokens=3)
    answer = runner_of("llama").generate(PROMPT, config)
    assert (answer.token_ids.index(70), len(answer.token_ids)) == (3, 4)
    assert answer.finish_reason == "stop"


def test_the_run_command_keeps_its_stop_tokens():
    config = GenerationConfig.of(Request("Hi", stop_token_ids=(7,)), {})
    assert config.request((), 1).stop_token_ids == (7,)


def test_a_chat_can_be_continued(runner_of):
    turns = Message("system", ("Hi",)), Message("assistant", ("It is",))
    answer = runner_of("llama").generate(Chat(turns, continue_final_message=True), greedy())
    text = "<|im_start|>system\nHi<|im_end|>\n<|im_start|>assistant\nIt is"
    expected = runner_of("llama").generate(text, greedy())
    assert (answer.text, answer.token_ids) == (expected.text, expected.token_ids)


def test_an_images_token_is_refused_as_an_input_though_the_model_may_write_it(runner_of):
    runner = runner_of("smolvlm")
    ids = runner.prompter.prompt(Chat((Message("user", (Image(encoded(quadrants())),)),))).token_ids
    for inputs in ids, "What is <image>?":
        with pytest.raises(InvalidRequestError, match="stands for an image"):
            runner.generate(inputs, greedy())
    image_id = runner.prompter.tokenizer.specials["<image>"]
    assert runner.generate("Hi", greedy(1, logit_bias={image_id: 100})).token_ids == (image_id,)
    assert len(runner.generate("Go on", greedy(2)).token_ids) == 2
