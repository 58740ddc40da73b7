"""Real models of a billion weights and more, and long prompts, for `make test-models` alone."""

import json
from functools import partial

import pytest

from benchmarks.long_context import CODE, haystack
from benchmarks.quality import prose_kl
from kvrelay.client import Message
from kvrelay.engine.engine import Engine
from kvrelay.runner import GenerationConfig, TextLLMRunner
from tests.support.cluster import PATIENT, Cluster, Service
from tests.support.reference import question
from tests.support.schemas import CLOSED, WHOLE, record

pytestmark = [pytest.mark.large, pytest.mark.timeout(3600)]

# The most mean KL divergence from float32 that each may have.
MOST_KL = {"HuggingFaceTB/SmolLM2-1.7B-Instruct": 0.006, "HuggingFaceTB/SmolLM3-3B": 0.006}
STORY = "Tell a long story about a lighthouse."


@pytest.mark.parametrize("model", MOST_KL)
def test_executorch_stays_close_to_transformers(exported, model):
    engine = Engine.load(exported(model))
    assert prose_kl(engine, model).mean() <= MOST_KL[model]


@pytest.mark.parametrize("model", MOST_KL)
def test_the_tokens_are_the_same_alone_split_and_after_a_kill(exported, model, tmp_path):
    path = exported(model).path
    options = {"temperature": 1, "seed": 5, "ignore_eos": True}
    config = GenerationConfig(max_new_tokens=48, **options)
    alone = TextLLMRunner(path).generate(question(STORY), config)

    with Cluster(path, tmp_path).start(decode=2, gateway_flags=PATIENT) as cluster:
        chat = [Message("system", "/no_think"), Message("user", "What is the capital of France?")]
        fact = cluster.client.generate(chat, temperature=0, max_tokens=16)
        moved, _ = cluster.interrupt(Service.kill, STORY, max_tokens=48, **options)

    assert "Paris" in fact.text
    assert (fact.stats.prefill_worker, fact.stats.kv_bytes > 0) == ("prefill-0", True)
    assert (moved.token_ids, moved.stats.migrations) == (alone.token_ids, 1)


def test_smollm3_thinks_apart_from_its_answer_and_keeps_to_a_budget(exported, tmp_path):
    path = exported("HuggingFaceTB/SmolLM3-3B").path
    schema = record("sum", sum=WHOLE) | CLOSED
    with Cluster(path, tmp_path).start(gateway_flags=PATIENT, timeout=3000) as cluster:
        ask = partial(cluster.client.generate, "What is 17 + 25?", temperature=0, max_tokens=1500)
        free, brief = ask(), ask(reasoning_budget=24)
        shaped, quick = ask(reasoning_budget=24, json_schema=schema), ask(reasoning_effort="none")

    assert free.stats.reasoning_tokens > 24
    assert brief.stats.reasoning_tokens == shaped.stats.reasoning_tokens == 24
    assert "17" in brief.reasoning and free.reasoning.startswith(brief.reasoning)
    assert quick.reasoning == ""
    assert json.loads(shaped.text) == {"sum": 42}
    for answer in free, brief, quick:
        assert (answer.finish_reason, "42" in answer.text) == ("stop", True)
        assert "think>" not in answer.reasoning + answer.text


def test_a_fact_is_found_in_16000_tokens_across_the_split(exported, tmp_path):
    path = exported("ibm-granite/granite-4.0-350m").path
    with Cluster(path, tmp_path).start(flags=["--threads", 2], timeout=3000) as cluster:
        prompt = haystack(cluster.client, 16000)
        answer = cluster.client.generate(prompt, temperature=0, max_tokens=48)
    assert CODE in answer.text
    assert answer.stats.prompt_tokens >= 16000
    assert (answer.stats.prefill_worker, answer.stats.kv_bytes > 0) == ("prefill-0", True)
