"""Keeps compiled kernels between runs, in the folder that Numba chooses.

Numba's own files will not do. They have no checksum, so a damaged one stops every start. And all
kinds of CPU share one index of numbered files, so a race can give one of them another's code.
"""

import hashlib
import logging
import pickle
import secrets
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import FunctionCache, NullCache
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from kvrelay.core.turns import turn

log = logging.getLogger(__name__)

_CHECKSUM_BYTES = 32
_SOURCES = ("*.py", "isa/*.py")


class CachedCallback(CFunc):
    """A C callback that is loaded or compiled at once, unless another process is compiling it.

    That one is waited for only when `address` is read. So processes that start together pass each
    other, and each compiles different kernels.
    """

    _sig: object
    _wrapper_address: int | None

    def __init__(
        self, function: Callable[..., Any], signature: Any, options: dict[str, str]
    ) -> None:
        super().__init__(function, signature, locals={}, options=options)
        self._cache = kernel_cache(function)
        self._prepare(wait=False)

    @property
    def address(self) -> int:
        if self._wrapper_address is None:
            self._prepare(wait=True)
        assert self._wrapper_address is not None
        return self._wrapper_address

    def _prepare(self, *, wait: bool) -> None:
        file = self._cache.file(self._sig) if isinstance(self._cache, _KernelCache) else None
        with turn(None if file and file.exists() else file, wait=wait) as is_ours:
            if is_ours:
                self.compile()


def kernel_cache(function: Callable[..., Any]) -> Any:
    """The object to assign to `_cache` on the dispatcher that Numba makes of the function."""
    try:
        return _KernelCache(function)
    except RuntimeError:  # which says that none of its folders can be written to
        _warn_once("no folder for them can be written to")
        return NullCache()


def awaits_compiling(module: str) -> bool:
    """Whether the cache could keep the kernels of a module of this package, and has none."""
    cache = kernel_cache(awaits_compiling)  # this package's functions all have the same folder
    return isinstance(cache, _KernelCache) and not cache._cache_file.has(module)


class _KernelCache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _KernelFiles(Path(self.cache_path), function)

    def file(self, signature: object) -> Path:
        key = self._index_key(signature, cpu_target.target_context.codegen())
        return self._cache_file.path(key)

    def load_overload(self, sig: object, target_context: Any) -> Any:
        """Numba's own first imports all that it can compile, and SciPy. Loading needs neither."""
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)


class _KernelFiles:
    """One file for each key, which is Numba's: the signature, the CPU and its features."""

    def __init__(self, folder: Path, function: Callable[..., Any]) -> None:
        self._folder = folder
        self._name = f"{function.__module__}.{function.__name__}"
        # Most of a kernel lies outside its function's own file.
        folders = {Path(__file__).parent, Path(function.__code__.co_filename).parent}
        sources = sorted(
            path for folder in folders for pattern in _SOURCES for path in folder.glob(pattern)
        )
        cpu = cpu_target.target_context.codegen().magic_tuple()
        compiler = sys.version, numba.__version__, llvmlite.__version__, cpu
        self._build = _digest(b"".join(map(Path.read_bytes, sources)) + repr(compiler).encode())

    def has(self, module: str) -> bool:
        return any(self._folder.glob(f"{module}.*-{self._build}-*.nbc"))

    def load(self, key: object) -> object:
        """None if the file is missing, damaged or another key's. It is then compiled and saved."""
        path = self.path(key)
        try:
            data = path.read_bytes()
        except OSError:
            return None
        checksum, payload = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        return pickle.loads(payload) if checksum == _checksum(path, payload) else None

    def save(self, key: object, compiled: object) -> None:
        path, payload = self.path(key), dumps(compiled)
        partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}")
        try:
            partial.write_bytes(_checksum(path, payload) + payload)
            partial.replace(path)
        except OSError as error:
            _warn_once(f"their folder cannot be written to ({error.strerror})")
            with suppress(OSError):
                partial.unlink()

    def path(self, key: object) -> Path:
        return self._folder / f"{self._name}-{self._build}-{_digest(repr(key).encode())}.nbc"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


@cache
def _warn_once(cause: str) -> None:
    log.warning(
        "Each start will compile the kernels again, since %s; set NUMBA_CACHE_DIR to keep them",
        cause,
    )
