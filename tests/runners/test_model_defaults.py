"""The runners take a model's context, sampling defaults and template as a cluster does."""

import json
import re
import shutil
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from kvrelay.cli.main import app
from kvrelay.core.bundle import Bundle
from kvrelay.core.errors import InvalidRequestError
from kvrelay.engine import capacity
from kvrelay.runner import Constraint, GenerationConfig, TextLLMRunner
from tests.runners.cases import PROMPT, greedy

MODELS = {"temperature": 5.0, "top_k": 3, "repetition_penalty": 1.3}
NEUTRAL = {"temperature": 1.0, "top_k": 0, "repetition_penalty": 1.0}


@pytest.fixture(scope="module")
def bundle(bundle_of, tmp_path_factory):
    """The tiny Llama, with sampling defaults and a long context."""
    folder = tmp_path_factory.mktemp("tuned") / "bundle"
    plain = Bundle.open(shutil.copytree(bundle_of("llama", "eager").path, folder))
    config = replace(plain.config, text=replace(plain.config.text, context=32_768))
    replace(plain, config=config, generation_config=MODELS).write_manifest()
    return Bundle.open(folder)


def tokens(runner, **options):
    runner.reset()
    config = GenerationConfig(seed=3, max_new_tokens=12, ignore_eos=True, **options)
    return list(runner.generate(PROMPT, config).token_ids)


def run(bundle, prompt, *flags):
    arguments = ["run", str(bundle.path), prompt, "--json", "--threads=1", "--seed=3", *flags]
    arguments += ["--max-tokens=12", "--ignore-eos"]
    return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)


def test_options_that_are_not_given_are_the_models(bundle, runner_of):
    tuned, plain = TextLLMRunner(bundle.path, threads=1), runner_of("llama")
    assert tokens(tuned) == tokens(plain, **MODELS) != tokens(plain)
    assert tokens(tuned, **NEUTRAL) == tokens(plain, **NEUTRAL)
    assert tokens(tuned, top_k=0) == tokens(plain, **MODELS | {"top_k": 0}) != tokens(tuned)
    assert tokens(plain) == tokens(plain, temperature=0.8)

    assert run(bundle, PROMPT, "--raw")["token_ids"] == tokens(tuned)
    assert run(bundle, PROMPT, "--raw", "--top-k=0")["token_ids"] == tokens(tuned, top_k=0)


def test_assigning_an_option_sets_it_and_copying_a_config_does_not():
    config = replace(GenerationConfig(), seed=1)
    config.top_p = 1.0
    assert config.request((), 1).unset == {"temperature", "top_k", "min_p", "repetition_penalty"}


def test_memory_bounds_a_runners_context(bundle, monkeypatch, caplog):
    assert TextLLMRunner(bundle.path).prompter.context == 32_768
    monkeypatch.setattr(capacity, "usable_memory", lambda: 1 << 30)
    # A context that the default pool holds is never cut, and the tiny model's takes a few MB.
    assert TextLLMRunner(bundle.path).prompter.context == 32_768
    monkeypatch.setattr(capacity, "DEFAULT_KV_CACHE_BYTES", capacity.pool_bytes(bundle, 9000, 0))
    runner = TextLLMRunner(bundle.path, threads=1)
    runner.load()

    assert runner.prompter.context == runner._conversation.session.engine.context == 8192
    assert "the context is 8,192 positions: memory of 1GB" in caplog.text
    with pytest.raises(InvalidRequestError, match="context of 8192"):
        runner.generate([7] * 8192, greedy())


def test_run_takes_a_chat_template(bundle, tmp_path):
    (tmp_path / "qa.jinja").write_text("Q: {{ messages[0].content }} A:")
    templated = run(bundle, "Why?", f"--chat-template={tmp_path / 'qa.jinja'}")
    assert templated["token_ids"] == run(bundle, "Q: Why? A:", "--raw")["token_ids"]


def test_a_constrained_answer_ends_at_the_token_that_closes_the_templates_turns(bundle, tmp_path):
    template = tmp_path / "turns.jinja"
    template.write_text("{% for m in messages %}{{ m.content }}<|im_start|>{% endfor %}")
    runner = TextLLMRunner(bundle.path, chat_template=template)
    runner.load()
    end = runner.prompter.tokenizer.specials["<|im_start|>"]
    digits = Constraint("regex", ("[0-9]{3,}",))

    config = greedy(20, ignore_eos=False, constraint=digits, logit_bias={end: 100})
    answer = runner.generate("Why?", config)

    assert re.fullmatch("[0-9]{3}", answer.text)
    assert (answer.token_ids[-1], answer.finish_reason) == (end, "stop")
