"""Old and new processes understand each other, as a rolling upgrade needs.

The old side is what real released processes sent for one request, and their protos.
"""

from contextlib import AsyncExitStack

import numpy as np
import pytest
from google.protobuf import descriptor_pb2, message_factory

from kvrelay.core.block_keys import prompt_keys
from kvrelay.core.handoff import Region
from kvrelay.rpc.kv_codec import KVDecoder
from kvrelay.rpc.strict import refuse_unknown_fields
from kvrelay.rpc.worker_messages import job_from_proto
from kvrelay.v1.worker_pb2 import DecodeRequest, PrefillRequest, PrefillResponse
from kvrelay.v1.worker_pb2_grpc import DecodeServiceStub, PrefillServiceStub
from tests.release.cases import WIRE, gateway_request, results_of
from tests.workers.fleet import Fleet, answer_of


@pytest.fixture
async def fleet(release, tmp_path):
    bundle = WIRE.export_as_released(release, tmp_path / "bundle")
    async with AsyncExitStack() as stack:
        yield Fleet(lambda family: bundle, stack)


@pytest.fixture
def old_request(release):
    return DecodeRequest.FromString((release / "wire" / "decode-request.binpb").read_bytes())


@pytest.fixture
def old_handoff(release):
    files = sorted((release / "wire").glob("prefill-*.binpb"))
    return [PrefillResponse.FromString(file.read_bytes()) for file in files]


def assert_an_old_worker_takes(message, release):
    """A worker refuses a request with a field that its own protos lack."""
    files = descriptor_pb2.FileDescriptorSet.FromString((release / "protos.binpb").read_bytes())
    kind = message_factory.GetMessages(files.file)[message.DESCRIPTOR.full_name]
    refuse_unknown_fields(kind.FromString(message.SerializeToString()))


async def test_a_new_gateway_asks_an_old_worker_for_the_same_job(release, fleet, old_request):
    request = gateway_request(release, fleet.bundle)
    assert_an_old_worker_takes(request, release)
    assert request.fingerprint == old_request.fingerprint
    assert job_from_proto(request) == job_from_proto(old_request)
    keys = prompt_keys(job_from_proto(request).prompt, fleet.bundle.config)
    assert [key.hex() for key in keys] == results_of(release)["wire"]["block_keys"] != []


async def test_a_new_decode_worker_serves_between_old_processes(
    release, fleet, old_request, old_handoff
):
    asked = []

    def answer_as_the_release_did(request, events):
        asked.append(request)
        return old_handoff

    prefill, decode = await fleet.pair()
    old_request.prefill_address = await fleet.proxy(prefill, answer_as_the_release_did)
    answer = await answer_of(DecodeServiceStub(decode.channel).Decode(old_request))

    (request,) = asked
    assert_an_old_worker_takes(request, release)
    released = results_of(release)["wire"]
    assert answer.started.prefill_worker == old_handoff[0].header.worker
    assert list(answer.ids) == released["token_ids"]
    logprobs = [token.logprobs.chosen.logprob for token in answer.tokens]
    assert logprobs == pytest.approx(released["logprobs"], abs=0.005)


async def test_a_new_prefill_worker_sends_what_an_old_one_sent(fleet, old_request, old_handoff):
    prefill = await fleet.prefill(chunk_size=128)
    request = PrefillRequest(fingerprint=old_request.fingerprint, prompt=old_request.prompt)
    handoff = [event async for event in PrefillServiceStub(prefill.channel).Prefill(request)]
    assert handoff[0].header.fingerprint == old_handoff[0].header.fingerprint

    # One checker passes both, so the checksums are still made in the released way.
    prompt = job_from_proto(old_request).prompt
    (old_kv, old), (new_kv, new) = (
        received(each, prompt, fleet.position_bytes) for each in (old_handoff, handoff)
    )
    np.testing.assert_allclose(new_kv, old_kv, atol=0.01, rtol=0.01)
    np.testing.assert_allclose(
        *(np.frombuffer(r.hidden, np.float32) for r in (new, old)), atol=0.01
    )
    assert (new.start_pos, new.cross_mask) == (old.start_pos, old.cross_mask)


def received(handoff, prompt, position_bytes):
    _, *chunks, last = handoff
    cross = sum(each.chunk.count for each in chunks) - len(prompt)
    expected = {Region.CROSS: range(cross), Region.SELF: range(len(prompt))}
    decoder = KVDecoder(prompt, position_bytes, expected)
    data = b"".join(decoder.chunk(each.chunk).data for each in chunks)
    return np.frombuffer(data, np.float16), decoder.trailer(last.trailer)
