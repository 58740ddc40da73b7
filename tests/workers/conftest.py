from contextlib import AsyncExitStack

import pytest

from tests.workers.fleet import Fleet


@pytest.fixture
async def fleet(bundle_of):
    async with AsyncExitStack() as stack:
        workers = Fleet(bundle_of, stack)
        yield workers
        await workers.assert_nothing_leaked()
