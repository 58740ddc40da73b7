import pytest

from tests.support.stack import stack

__all__ = ["stack"]


@pytest.fixture(scope="session")
def bundle(int4_of):
    """Qwen3.5 with no tower, in int4: as exact as int8, with no program to lower."""
    return int4_of("qwen3_5", text_only=True)


@pytest.fixture
def bundle_of(bundle):
    """So that `stack` serves it."""
    return lambda *_: bundle
