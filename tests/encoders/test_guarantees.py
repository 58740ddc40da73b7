"""A text's vector and a pair's score have the same bits, whatever else happens."""

import asyncio
import random
import shutil

import grpc
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.core.bundle import Bundle
from kvrelay.core.encoding import EmbedRequest, Sequences
from kvrelay.core.limits import MAX_EMBED_TEXTS
from kvrelay.engine.encoding import EncodingEngine
from kvrelay.engine.settings import EngineSettings
from kvrelay.kernels.threads import own_pool
from kvrelay.prompt.encoder_prompter import EncoderPrompter
from kvrelay.runner import Embedder, Reranker
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.cluster import PATIENCE, PATIENT, TRIES, Cluster, wait_until
from tests.support.tiny_encoders import EMBEDDERS, words

QUERY = "which planet is largest"
# Around the sizes of the kernels' tiles, blocks and spans, and past every model's length.
TEXTS = [words(n, seed=n) for n in (0, 1, 2, 5, 13, 14, 15, 22, 30, 61, 62, 63, 126, 200, 700)]
# Between them: each kind of attention, each pooling, dense layers and each kind of score.
MODELS = [
    "bert_dense",
    "bert_every_pooling",
    "mpnet",
    "modernbert",
    "qwen3",
    "embedding_gemma",
    "bert_reranker",
    "modernbert_reranker",
    "qwen3_reranker",
]


def bits(rows):
    return [row.tobytes() for row in np.asarray(rows, np.float32)]


def run(runner, texts):
    if isinstance(runner, Embedder):
        return bits(runner.embed(texts, truncate=True).vectors)
    return bits(runner.rerank(QUERY, texts).scores)


def vectors_of(reply):
    return bits([list(embedding.values) for embedding in reply.embeddings])


def scores_of(reply):
    return bits([result.score for result in sorted(reply.results, key=lambda each: each.index)])


def many_texts(count):
    rng = random.Random(0)
    return [words(rng.randint(1, 250), seed) for seed in range(count)]


def computed(worker):
    return worker.metric("kvrelay_computed_positions_total")


def open_channel(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


@pytest.mark.parametrize("name", MODELS)
def test_the_bits_are_the_same_alone_and_in_any_batch_and_order(runner_of, name):
    runner = runner_of(name)
    alone = {text: run(runner, [text])[0] for text in TEXTS}
    assert len(set(alone.values())) >= len(TEXTS) - 1

    @settings(derandomize=True, deadline=None, max_examples=12, database=None)
    @given(st.lists(st.sampled_from(TEXTS), min_size=2, max_size=40))
    def check(batch):
        assert run(runner, batch) == [alone[text] for text in batch]

    check()
    several_batches = random.Random(name).choices(TEXTS, k=100)
    assert run(runner, several_batches) == [alone[text] for text in several_batches]


@pytest.mark.parametrize("name", MODELS)
def test_the_bits_are_the_same_on_any_number_of_threads(encoder_of, exported, monkeypatch, name):
    # The process's own pool keeps the size that an earlier test gave it.
    monkeypatch.setattr("kvrelay.backends.executorch_runtime.start_threads", own_pool)
    load = Embedder if name in EMBEDDERS else Reranker
    path, results = exported(encoder_of(name)).path, []
    for threads in 1, 2, 5:
        runner = load(path, threads=threads)
        results.append(run(runner, TEXTS) + run(runner, TEXTS[3:4]) + run(runner, TEXTS[-1:]))
    assert results[0] == results[1] == results[2]


async def test_a_worker_serves_the_least_first_though_it_came_last(encoder_of, exported, runner_of):
    """Their prompts differ in length and are not pooled, which a shared batch must keep apart."""
    name = "bert_every_pooling"
    bundle, finished = exported(encoder_of(name)), []
    prompter = EncoderPrompter(bundle.config, bundle.prompt_folder)
    engine = EncodingEngine(bundle, EngineSettings(threads=1))

    async def ask(caller, texts, input_type):
        prepared = prompter.prepare(EmbedRequest(texts, input_type=input_type, truncate=True))
        vectors = await engine.encode(prepared.sequences, caller, 1, is_short=len(texts) == 1)
        finished.append(caller)
        return bits(vectors)

    asked = [("bulk", TEXTS * 8, None), ("page", TEXTS, "document"), ("query", [QUERY], "query")]
    calls = asyncio.gather(*(ask(*each) for each in asked))
    await asyncio.sleep(0)  # so that all are queued before the engine starts
    async with engine:
        results = await calls
    assert finished == ["query", "page", "bulk"]
    for (_, texts, input_type), result in zip(asked, results, strict=True):
        assert result == bits(runner_of(name).embed(texts, input_type, truncate=True).vectors)


@pytest.mark.parametrize("length", [600, 1500])
async def test_a_caller_with_long_texts_gets_no_more_tokens_for_it(encoder_of, exported, length):
    """The other caller's twelve texts are together about as long as one or two of those."""
    folder = encoder_of("nomic_bert").with_name(f"long-{length}")
    shutil.copytree(encoder_of("nomic_bert"), folder)
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 1500}')
    engine, finished = EncodingEngine(exported(folder), EngineSettings(threads=1)), []

    async def ask(caller, lengths):
        tokens = np.tile(np.array([[9, 0]], np.int32), (sum(lengths), 1))
        await engine.encode(Sequences(tokens, lengths), caller, 1, is_short=False)
        finished.append(caller)

    calls = asyncio.gather(*(ask("long", [length]) for _ in range(12)), ask("page", [100] * 12))
    await asyncio.sleep(0)
    async with engine:
        await calls
    assert finished.index("page") <= 4


async def test_a_stream_of_new_callers_does_not_starve_an_old_one(embedder_bundle):
    engine, callers = (
        EncodingEngine(Bundle.open(embedder_bundle), EngineSettings(1)),
        iter(range(800)),
    )

    async def ask(caller, count):
        await engine.encode(
            Sequences(np.zeros((200 * count, 2), np.int32), [200] * count), caller, 1, False
        )

    async def keep_asking():
        for caller in callers:
            await ask(str(caller), 1)

    async with engine:
        crowd = asyncio.gather(*(keep_asking() for _ in range(32)))
        await ask("old", 4)
        left = len([*callers])
        await crowd
    assert left > 400


def test_a_large_request_spreads_over_the_workers_and_no_bit_changes(embedder_cluster, runner_of):
    texts, workers = many_texts(400), embedder_cluster.workers
    before = [computed(worker) for worker in workers]
    with open_channel(embedder_cluster.gateway.address) as channel:
        reply = InferenceServiceStub(channel).Embed(pb.EmbedRequest(texts=texts), PATIENCE)
    assert vectors_of(reply) == run(runner_of("bert"), texts)
    shares = [computed(worker) - count for worker, count in zip(workers, before, strict=True)]
    assert min(shares) > 0
    assert sum(shares) == reply.usage.prompt_tokens


def test_callers_who_share_batches_get_their_own_bits(embedder_cluster, runner_of):
    rng = random.Random(1)
    batches = [rng.choices(TEXTS, k=rng.choice([1, 1, 3, 20])) for _ in range(24)]
    with open_channel(embedder_cluster.gateway.address) as channel:
        embed = InferenceServiceStub(channel).Embed
        calls = [embed.future(pb.EmbedRequest(texts=b, truncate=True), PATIENCE) for b in batches]
        for batch, call in zip(batches, calls, strict=True):
            assert vectors_of(call.result()) == run(runner_of("bert"), batch)


def test_a_served_reranker_gives_the_bits_of_one_in_process(reranker_server, runner_of):
    documents = TEXTS + many_texts(100)
    with open_channel(reranker_server.address) as channel:
        request = pb.RerankRequest(query=QUERY, documents=documents)
        reply = InferenceServiceStub(channel).Rerank(request, PATIENCE)
    assert scores_of(reply) == run(runner_of("bert_reranker"), documents)


def test_a_query_overtakes_a_bulk_job_which_can_be_cancelled(embedder_cluster, runner_of):
    cluster, bulk = embedder_cluster, pb.EmbedRequest(texts=[words(254)] * MAX_EMBED_TEXTS)
    address = cluster.gateway.address

    def overtakes():
        before = {worker: computed(worker) for worker in cluster.workers}
        job = InferenceServiceStub(ours).Embed.future(bulk, PATIENCE)
        wait_until(lambda: all(computed(w) > count for w, count in before.items()), "the job")
        reply = InferenceServiceStub(theirs).Embed(pb.EmbedRequest(texts=[QUERY]), PATIENCE)
        was_running = job.cancel()
        assert vectors_of(reply) == run(runner_of("bert"), [QUERY])
        cluster.wait_idle()
        return was_running

    with open_channel(address) as ours, open_channel(address) as theirs:
        assert any(overtakes() for _ in range(TRIES))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert_every_pooling", "bert_reranker"])
def test_a_worker_killed_in_a_request_is_unseen(encoder_of, exported, runner_of, tmp_path, name):
    texts = many_texts(600)
    cluster = Cluster(exported(encoder_of(name)).path, tmp_path)
    with (
        cluster.start(prefill=0, decode=2, gateway_flags=PATIENT),
        open_channel(cluster.gateway.address) as channel,
    ):
        stub, (victim, survivor) = InferenceServiceStub(channel), cluster.decode
        victim.freeze()  # so that it is sure to hold a part of the request when it dies
        if name in EMBEDDERS:
            request = pb.EmbedRequest(texts=texts, truncate=True)
            call, read = stub.Embed.future(request, PATIENCE), vectors_of
        else:
            request = pb.RerankRequest(query=QUERY, documents=texts)
            call, read = stub.Rerank.future(request, PATIENCE), scores_of
        wait_until(lambda: computed(survivor), "the request to begin")
        assert not call.done()
        victim.kill()
        assert read(call.result()) == run(runner_of(name), texts)
        assert computed(survivor) == call.result().usage.prompt_tokens
