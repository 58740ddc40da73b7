from tests.adapters.conftest import adapters_of
from tests.gateway.conftest import bench
from tests.registry.conftest import site
from tests.support.stack import stack

__all__ = ["adapters_of", "bench", "site", "stack"]
