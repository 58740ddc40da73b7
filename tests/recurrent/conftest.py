from contextlib import AsyncExitStack

import pytest

from tests.support.stack import Stack


@pytest.fixture(scope="session")
def bundle(int4_of):
    """Qwen3.5 with no tower, in int4: as exact as int8, with no program to lower."""
    return int4_of("qwen3_5", text_only=True)


@pytest.fixture
async def stack(bundle):
    async with AsyncExitStack() as exits:
        stack = Stack(lambda *_: bundle, exits)
        yield stack
        await stack.fleet.assert_nothing_leaked()
        await stack.bench.until_idle()
