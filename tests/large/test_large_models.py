"""Real models of a billion weights and more. Only `make test-models` runs them."""

import pytest

from benchmarks.quality import load_reference, prose_tokens, text_kl
from kvrelay.engine.engine import Engine
from kvrelay.runner import GenerationConfig, TextLLMRunner
from tests.support.cluster import PATIENT, Cluster, Service
from tests.support.reference import question

pytestmark = [pytest.mark.large, pytest.mark.timeout(3600)]

# The most mean KL divergence from float32 that each may have.
MOST_KL = {"HuggingFaceTB/SmolLM2-1.7B-Instruct": 0.006}
STORY = "Tell a long story about a lighthouse."


@pytest.mark.parametrize("model", MOST_KL)
def test_executorch_stays_close_to_transformers(exported, model):
    engine = Engine.load(exported(model))
    assert text_kl(engine, load_reference(model), prose_tokens(engine)).mean() <= MOST_KL[model]


@pytest.mark.parametrize("model", MOST_KL)
def test_the_tokens_are_the_same_alone_split_and_after_a_kill(exported, model, tmp_path):
    path = exported(model).path
    config = GenerationConfig(temperature=1, seed=5, max_new_tokens=48, ignore_eos=True)
    alone = TextLLMRunner(path).generate(question(STORY), config)

    with Cluster(path, tmp_path).start(decode=2, gateway_flags=PATIENT) as cluster:
        fact = cluster.client.generate(
            "What is the capital of France?", temperature=0, max_tokens=16
        )
        moved, _ = cluster.interrupt(Service.kill, STORY, seed=5, max_tokens=48, ignore_eos=True)

    assert "Paris" in fact.text
    assert (fact.stats.prefill_worker, fact.stats.kv_bytes > 0) == ("prefill-0", True)
    assert (moved.token_ids, moved.stats.migrations) == (alone.token_ids, 1)
