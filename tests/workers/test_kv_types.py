"""Workers and runners whose KV types differ never take each other's KV as it is."""

import numpy as np
import pytest

from kvrelay.client import OverloadedError
from kvrelay.core.cache_layout import KVDType
from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.job import Job, Prompt
from kvrelay.engine.engine import Engine
from kvrelay.engine.settings import EngineSettings
from kvrelay.gateway.fleet.pools import WorkerAddress
from kvrelay.runner import GenerationConfig, MultimodalRunner
from tests.families.variants import IDS
from tests.support.reference import noise_image
from tests.support.stack import stack
from tests.workers.fleet import failure_of

__all__ = ["stack"]

OPTIONS = {"prompt": IDS[:150], "max_tokens": 20, "seed": 5, "temperature": 1, "ignore_eos": True}
BOTH_WAYS = [(KVDType.INT8, KVDType.FLOAT16), (KVDType.FLOAT16, KVDType.INT8)]


def test_int8_is_the_default_where_the_weights_are_quantized(bundle_of):
    int8, float16 = (Engine.load(bundle_of("llama", it)) for it in ("executorch", "eager"))
    assert (int8.layout.dtype, float16.layout.dtype) == ("int8", "float16")
    assert int8.layout.block_bytes < 0.65 * float16.layout.block_bytes
    other = Engine.load(int8.bundle, EngineSettings(kv_dtype=KVDType.FLOAT16))
    assert other.numerics != int8.numerics  # which keeps their files apart in the disk tier


def test_an_unknown_type_is_refused(bundle_of):
    with pytest.raises(InvalidRequestError, match=r"kv_dtype.*int8.*float16"):
        MultimodalRunner(bundle_of("llama").path, kv_dtype="fp8")


@pytest.mark.parametrize(("theirs", "ours"), BOTH_WAYS)
async def test_a_gateway_pairs_only_like_workers(stack, theirs, ours):
    await stack.start(backend="executorch", kv_dtype=ours, prefix_cache=False)
    alone = await stack.client.generate(**OPTIONS)
    nodes = [await stack.fleet.prefill(kv_dtype=dtype) for dtype in (theirs, ours)]
    addresses = [WorkerAddress.parse(node.address) for node in nodes]
    for known in 1, 2:
        client = (await stack.gateway(prefill=addresses[:known])).client
        answer = await client.generate(**OPTIONS)
        assert (answer.token_ids, answer.stats.migrations) == (alone.token_ids, 0)
        assert (answer.stats.kv_bytes > 0) == (known == 2)
    assert nodes[0].status.prompt_positions == 0


async def test_an_idle_prefill_worker_of_the_other_type_does_not_hide_an_overload(stack):
    await stack.start(backend="executorch", prefill=1, max_running=1, max_waiting=0)
    (like,), other = stack.prefill, await stack.fleet.prefill(kv_dtype=KVDType.FLOAT16)
    addresses = [WorkerAddress.parse(node.address) for node in (like, other)]
    client = (await stack.gateway(prefill=addresses)).client
    async with like.worker.engine.reserve(Job(Prompt(IDS[:5]))):
        with pytest.raises(OverloadedError):
            await client.generate(**OPTIONS)
    assert stack.computed == 0


@pytest.mark.parametrize(("theirs", "ours"), BOTH_WAYS)
async def test_a_decode_worker_refuses_the_other_type(fleet, theirs, ours):
    prefill, decode = await fleet.prefill(kv_dtype=theirs), await fleet.decode(kv_dtype=ours)
    error = await failure_of(decode.start(Job(Prompt(IDS[:100])), prefill))
    assert f"keeps its KV in '{theirs}', not {ours}" in error.details()


@pytest.mark.parametrize(("theirs", "ours"), BOTH_WAYS)
@pytest.mark.parametrize(
    "family", ["llama", "qwen2", "qwen3", "gemma4", "qwen3_5", "lfm2", "mllama"]
)
def test_a_kv_file_is_converted(bundle_of, family, theirs, ours, tmp_path):
    """On `eager`, where the KV's rounding is the only error."""
    path, config = tmp_path / "kv", GenerationConfig(max_new_tokens=1, temperature=0, logprobs=5)
    saver, loader = (
        MultimodalRunner(bundle_of(family, "eager").path, threads=1, kv_dtype=dtype)
        for dtype in (theirs, ours)
    )

    def logprobs(runner):
        (scores,) = runner.generate([list(IDS[150:153])], config).logprobs
        return [logprob for _, logprob in scores.top]

    saver.prefill([noise_image(1)] * (family == "mllama") + [list(IDS[:150])])
    saver.save_kv(path)
    loader.prefill([list(IDS[1:151])])
    expected = logprobs(saver)
    assert not np.allclose(logprobs(loader), expected, atol=0.15)
    loader.load_kv(path)
    np.testing.assert_allclose(logprobs(loader), expected, atol=0.15)
