"""A prediction follows its answer from worker to worker."""

from kvrelay.core.errors import PreemptedError
from tests.support.scripted_worker import Cue


async def test_each_attempt_has_the_prediction(bench):
    worker = await bench.add_worker("decode")
    worker.cues.append(Cue(PreemptedError("full"), tokens=3))
    await bench.start(decode=0)

    answer = await bench.client.generate("Hi", seed=bench.seed, max_tokens=10, prediction="Hello")

    sent = bench.prompter.tokenizer.encode_exactly("Hello")
    assert [list(request.prediction) for request in worker.requests] == [sent, sent]
    assert list(answer.token_ids) == bench.expected()


async def test_only_a_context_of_a_prediction_is_sent_whatever_it_holds(bench):
    job = bench.prompter.resolve(bench.request(prediction="\ud83d \x00" * 100_000))
    await bench.start()
    assert len(job.prediction) == bench.prompter.context
