"""A real gateway and real workers, all in the test's own event loop."""

from contextlib import AsyncExitStack

import httpx
import openai
import pytest

from kvrelay.gateway.fleet.pools import WorkerAddress
from kvrelay.gateway.models.listing import Naming
from kvrelay.rpc.transport import open_channel
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub
from tests.gateway.conftest import Bench
from tests.workers.fleet import PATIENCE, Fleet


class Stack:
    """`start` makes `prefill`, `decode`, `bench` (the gateway), and its clients."""

    def __init__(self, bundle_of, exits):
        self.bundle_of, self._exits = bundle_of, exits
        self.naming = Naming("")

    async def start(
        self, family="llama", backend="eager", prefill=0, decode=1, plan=(), handoff=None, **engine
    ):
        bundle, enter = self.bundle_of(family, backend), self._exits.enter_async_context
        self.fleet = Fleet(lambda family: bundle, self._exits)
        self.fleet.kv_dtype = engine.get("kv_dtype")
        self.prefill = [await self.fleet.prefill(**engine) for _ in range(prefill)]
        self.decode = [await self.fleet.decode(handoff, **engine) for _ in range(decode)]
        self.plan = dict(plan) | {
            role: [WorkerAddress.parse(node.address) for node in getattr(self, role)]
            for role in ("prefill", "decode")
        }
        self.bench = await self.gateway(http_port=0)
        self.client = self.bench.client
        self.stub = InferenceServiceStub(await enter(open_channel(self.bench.server.address)))
        url = f"http://127.0.0.1:{self.bench.http_port}"
        self.http = await enter(
            httpx.AsyncClient(base_url=url, trust_env=False, verify=False, timeout=PATIENCE)
        )
        direct = openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)
        self.sdk = await enter(
            openai.AsyncOpenAI(
                base_url=f"{url}/v1", api_key="unused", max_retries=0, http_client=direct
            )
        )

    async def gateway(self, **plan):
        """Another, in front of the same workers."""
        bench = Bench(self.fleet.bundle, self._exits)
        bench.naming = self.naming
        await bench.start(decode=0, plan=self.plan | plan)
        return bench

    @property
    def nodes(self):
        return self.prefill + self.decode

    @property
    def computed(self):
        return sum(node.status.prompt_positions for node in self.nodes)

    async def post(self, path, **body):
        response = await self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    async def refusal(self, path, **body):
        response = await self.http.post(path, json=body)
        assert response.status_code == 400, response.text
        return response.json()["error"]["message"]


@pytest.fixture
async def stack(bundle_of):
    """After every test, however its requests ended, nothing may still be held."""
    async with AsyncExitStack() as exits:
        stack = Stack(bundle_of, exits)
        yield stack
        await stack.fleet.assert_nothing_leaked()
        await stack.bench.until_idle()
