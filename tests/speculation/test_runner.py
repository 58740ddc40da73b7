"""A runner's conversation is the same with speculation, though a step may run past its answer."""

from dataclasses import replace

import pytest

from kvrelay.core.errors import InvalidRequestError
from kvrelay.engine.sampler import Sampler
from kvrelay.runner import GenerationConfig, TextLLMRunner
from tests.support.drafts import fix_costs, words_of


def test_a_stop_string_inside_a_draft_leaves_the_same_conversation(bundle_of):
    plain, fast = (TextLLMRunner(bundle_of("llama").path, speculate=on) for on in (False, True))
    words = words_of(plain.prompter.tokenizer, plain.prompter.vocab_size)
    config = GenerationConfig(
        seed=1, temperature=3, max_new_tokens=60, logit_bias=words, logprobs=1
    )
    whole = plain.generate("Hello", replace(config, warming=True)).text
    config = replace(config, prediction=whole, stop=" ".join(whole.split()[40:44]))

    expected, got = ([each.generate("Hello", config) for _ in range(2)] for each in (plain, fast))

    assert [replace(each, stats=None) for each in got] == [
        replace(each, stats=None) for each in expected
    ]
    assert (fast.position, got[0].finish_reason) == (plain.position, "stop")
    assert 0 < got[0].stats.accepted_tokens <= got[0].stats.num_generated_tokens
    assert expected[0].stats.drafted_tokens == 0


def test_an_interrupt_while_a_draft_is_checked_leaves_kv_that_can_be_saved(
    bundle_of, monkeypatch, tmp_path
):
    plain, fast = (TextLLMRunner(bundle_of("llama").path, speculate=on) for on in (False, True))
    config = GenerationConfig(temperature=0, max_new_tokens=20, logit_bias={200: 100.0}, logprobs=0)
    sample, prompt = Sampler.sample, [[200] * 20]

    def interrupt_a_draft(self, logits):
        if fast._conversation.session.sequence.draft.tokens:
            raise KeyboardInterrupt
        return sample(self, logits)

    fix_costs(fast._conversation.load().engine)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Sampler, "sample", interrupt_a_draft)
        fast.generate(prompt, config)
    fast.save_kv(tmp_path / "kv")

    plain.generate(prompt, replace(config, max_new_tokens=1))
    expected = plain.generate((), config).logprobs
    assert fast.generate((), config).logprobs == expected
    plain.load_kv(tmp_path / "kv")
    assert plain.generate((), config).logprobs == expected


def test_a_prediction_that_is_no_string_is_refused_by_name(bundle_of):
    config = GenerationConfig(prediction={"type": "content", "content": "Hello"})
    with pytest.raises(InvalidRequestError, match="the prediction must be a string, not dict"):
        TextLLMRunner(bundle_of("llama").path).generate("Hello", config)


def test_the_flags_word_is_not_taken_for_true():
    with pytest.raises(InvalidRequestError, match="speculate must be True or False"):
        TextLLMRunner("model", speculate="off")
