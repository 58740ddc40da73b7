"""A prediction follows its answer from worker to worker, and reaches none that would refuse it."""

import pytest

from kvrelay.core.errors import PreemptedError
from tests.support.scripted_worker import Cue


@pytest.mark.parametrize("speculates", [True, False])
async def test_each_attempt_has_the_prediction_if_its_worker_speculates(bench, speculates):
    worker = await bench.add_worker("decode")
    worker.speculates = speculates
    worker.cues.append(Cue(PreemptedError("full"), tokens=3))
    await bench.start(decode=0)

    answer = await bench.client.generate("Hi", seed=bench.seed, max_tokens=10, prediction="Hello")

    sent = bench.prompter.tokenizer.encode_exactly("Hello") if speculates else []
    assert [list(request.prediction) for request in worker.requests] == [sent, sent]
    assert list(answer.token_ids) == bench.expected()


async def test_only_a_context_of_a_prediction_is_sent_whatever_it_holds(bench):
    job = bench.prompter.resolve(bench.request(prediction="\ud83d \x00" * 100_000))
    await bench.start()
    assert len(job.prediction) == bench.prompter.context
