from contextlib import AsyncExitStack

import pytest

from kvrelay.client import AsyncClient
from kvrelay.gateway.keys import ApiKeys
from kvrelay.gateway.settings import GatewaySettings
from tests.gateway.conftest import bench  # noqa: F401
from tests.support.stack import stack  # noqa: F401

KEYS = ("a", "b", "c")


@pytest.fixture
async def tenants(stack):  # noqa: F811
    """Starts the stack with three keys, and gives a client for each."""
    async with AsyncExitStack() as exits:

        async def start(*model, gateway=(), **options):
            settings = GatewaySettings(
                **{"poll_interval": 0.05, "worker_timeout": 60, **dict(gateway)}
            )
            await stack.start(*model, plan={"keys": ApiKeys(KEYS), "settings": settings}, **options)
            address = stack.bench.server.address
            return [await exits.enter_async_context(AsyncClient(address, api_key=k)) for k in KEYS]

        yield start
