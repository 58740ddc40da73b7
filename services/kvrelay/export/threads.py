"""Threads for calibration, whose results must not depend on how many there are."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from kvrelay.core.resources import usable_cores

# Like `map`. No result may depend on how many threads it has, so tasks are of fixed sizes.
Map = Callable[..., Iterable[Any]]


@contextmanager
def repeatable_threads() -> Iterator[Map]:
    """Yields a `map` over all cores, and meanwhile keeps each call of torch to one.

    How torch splits a sum depends on its threads, and one last bit would change every later layer.
    """
    before, alone = torch.get_num_threads(), partial(torch.set_num_threads, 1)
    pool = ThreadPoolExecutor(usable_cores(), initializer=alone)
    alone()
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(before)
