"""Workers with real engines and real sockets, in the test's own process."""

import asyncio
import io
import random
import threading
from dataclasses import dataclass, field, replace

import grpc
import PIL.Image
import pytest

from kvrelay.core.job import DraftResult, Job, Prompt
from kvrelay.core.request import Detail, Image
from kvrelay.core.sampling import Sampling
from kvrelay.decode.servicer import decode_worker
from kvrelay.engine.async_engine import AsyncEngine
from kvrelay.engine.capacity import whole_layout
from kvrelay.engine.engine import Engine
from kvrelay.engine.settings import EngineSettings
from kvrelay.prefill.servicer import prefill_worker
from kvrelay.prompt.prompter import Prompter
from kvrelay.rpc.logs import request_metadata
from kvrelay.rpc.server import Server
from kvrelay.rpc.settings import ServerSettings
from kvrelay.rpc.transport import open_channel
from kvrelay.rpc.worker_messages import decode_request, step_from_proto, step_to_proto
from kvrelay.v1 import worker_pb2, worker_pb2_grpc
from kvrelay.worker.settings import HandoffSettings, WorkerSettings
from tests.support.tiny_models import CONTEXT

PATIENCE = 120
CHUNK = 96  # not a multiple of the block size, so that chunks end inside blocks


def text(length, seed=0):
    """Token ids. With one seed, a shorter text is a prefix of a longer one."""
    rng = random.Random(seed)
    return tuple(rng.randrange(100, 400) for _ in range(length))


def job_of(prompt, max_tokens=6, **fields):
    """Sampled and with log probabilities, which show a difference too small to change a token."""
    prompt = prompt if isinstance(prompt, Prompt) else Prompt(prompt)
    return Job(
        prompt, **{"sampling": Sampling(seed=1), "logprobs": 2, **fields}, max_tokens=max_tokens
    )


def picture(colour, detail=Detail.LOW):
    file = io.BytesIO()
    PIL.Image.new("RGB", (60, 30), colour).save(file, "PNG")
    return Image(file.getvalue(), detail)


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@dataclass
class Answer:
    started: worker_pb2.Started
    tokens: list[worker_pb2.Token]

    @property
    def ids(self):
        return tuple(token.id for token in self.tokens)


class Brake:
    """Stops an engine's thread before a forward pass, as a slow model or a hang would."""

    def __init__(self, engine):
        self.holding = False
        self.crash = False
        self._allowed = float("inf")
        self._changed = threading.Condition()
        forward = engine.decoder.forward

        def braked(*arguments, **keywords):
            with self._changed:
                while self._allowed <= 0:
                    self.holding = True
                    self._changed.wait()
                self._allowed -= 1
            if self.crash:
                raise RuntimeError("the test broke the engine")
            return forward(*arguments, **keywords)

        engine.decoder.forward = braked

    def allow(self, steps=float("inf")):
        with self._changed:
            self._allowed, self.holding = steps, False
            self._changed.notify()

    async def held(self):
        await until(lambda: self.holding)


@dataclass
class Node:
    worker: object
    engine: Engine
    channel: grpc.aio.Channel
    brake: Brake = field(init=False)

    def __post_init__(self):
        self.brake = Brake(self.engine)
        self.address = self.worker.server.address

    @property
    def status(self):
        return self.worker.engine.status()

    def metric(self, name, **labels):
        return self.worker.server.registry.get_sample_value(f"kvrelay_{name}", labels)

    async def idle(self):
        await until(lambda: self.status.active == self.status.blocks_in_use == 0)

    async def info(self):
        stub = worker_pb2_grpc.WorkerServiceStub(self.channel)
        return await stub.GetWorkerStatus(worker_pb2.GetWorkerStatusRequest(), timeout=PATIENCE)

    def start(self, job, source="", *, fingerprint=None, age=0.0, timeout=PATIENCE):
        """Call Decode. `source` is a prefill worker or its address."""
        request = decode_request(
            job,
            fingerprint or self.worker.fingerprint,
            prefill_address=getattr(source, "address", source),
            age_seconds=age,
        )
        stub = worker_pb2_grpc.DecodeServiceStub(self.channel)
        return stub.Decode(request, timeout=timeout, metadata=request_metadata())

    async def ask(self, job, source="", **options):
        return await answer_of(self.start(job, source, **options))


def tokens_of(events):
    """Without their counts of drafts, which depend on the batch."""
    tokens = (token for event in events for token in step_from_proto(event.step))
    return list(
        step_to_proto(replace(token, draft_result=DraftResult()) for token in tokens).tokens
    )


async def answer_of(call):
    first, *rest = [event async for event in call]
    assert first.HasField("started")
    return Answer(first.started, tokens_of(rest))


async def failure_of(call):
    """The error that ends a call, which must come before any event."""
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call.read()
    return caught.value


class Fleet:
    """Set `family` before starting workers. Everything stops with the stack."""

    def __init__(self, bundle_of, stack):
        self.family = "llama"
        self.kv_dtype = None  # of `alone`
        self._bundle_of = bundle_of
        self._stack = stack
        self._nodes = []
        self._references = {}

    @property
    def bundle(self):
        return self._bundle_of(self.family)

    @property
    def position_bytes(self):
        return whole_layout(self.bundle).position_bytes

    def prompt(self, *parts):
        """A prompt of token ids and images."""
        prompter, ids, images = Prompter.from_bundle(self.bundle), (), ()
        for part in parts:
            if isinstance(part, Image):
                part, placed = prompter.place_image(part, len(ids))
                images += (placed,)
            ids += part
        return Prompt(ids, images)

    async def prefill(self, **options):
        return await self._start("prefill", prefill_worker, **options)

    async def decode(self, handoff=None, **options):
        handoff = handoff or HandoffSettings(local_prefill_tokens=0)
        return await self._start("decode", lambda *both: decode_worker(*both, handoff), **options)

    async def pair(self, **options):
        return await self.prefill(**options), await self.decode(**options)

    async def alone(self, job):
        """The job's tokens from one engine with no cache, no neighbours and no gRPC."""
        if self.family not in self._references:
            engine = AsyncEngine(
                self.engine(prefix_cache=False, chunk_size=256, kv_dtype=self.kv_dtype)
            )
            self._references[self.family] = await self._stack.enter_async_context(engine)
        front = self._references[self.family]
        async with front.reserve(job) as sequence:
            step = step_to_proto([token async for token in front.generate(sequence)])
            return tokens_of([worker_pb2.DecodeResponse(step=step)])

    async def proxy(self, prefill, rewrite):
        """The address of a stand-in for `prefill` that sends `rewrite(request, its events)`."""

        class Proxy:
            async def Prefill(self, request, context):
                call = worker_pb2_grpc.PrefillServiceStub(prefill.channel).Prefill(request)
                events = rewrite(request, [event async for event in call])
                for event in events:
                    if isinstance(event, asyncio.Event):
                        await event.wait()
                    else:
                        yield event

        server = Server("proxy", ServerSettings())
        register = worker_pb2_grpc.add_PrefillServiceServicer_to_server
        server.add(register, Proxy(), "kvrelay.v1.PrefillService")
        return (await self._stack.enter_async_context(server)).address

    async def assert_nothing_leaked(self):
        for node in self._nodes:
            node.brake.allow()
        for node in self._nodes:
            if not node.brake.crash:
                await node.idle()
                assert node.status.waiting == node.status.pending_positions == 0

    def engine(self, bundle=None, contexts=2, **settings):
        bundle = bundle or self.bundle
        pool = (
            int(contexts * CONTEXT) * whole_layout(bundle, settings.get("kv_dtype")).position_bytes
        )
        defaults = EngineSettings(threads=1, kv_cache_bytes=pool, chunk_size=CHUNK)
        return Engine.load(bundle, replace(defaults, **settings))

    async def _start(self, role, opener, bundle=None, server=None, disk=None, **settings):
        engine = self.engine(bundle, **settings)
        server = server or ServerSettings()
        name = f"{role}-{len(self._nodes)}"
        enter = self._stack.enter_async_context
        worker = await enter(opener(engine, WorkerSettings(name, server, 600, disk)))
        node = Node(worker, engine, await enter(open_channel(worker.server.address, server.tls)))
        self._stack.callback(node.brake.allow)
        self._nodes.append(node)
        return node
