import pytest

from tests.release.cases import RELEASES


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def release(request):
    """The folder that `record.py` wrote for each release."""
    return request.param
