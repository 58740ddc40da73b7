"""Fetches from a worker what a gateway needs of its model: a manifest, a tokenizer, a template."""

import asyncio
import json
import logging
import tempfile
import time
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import grpc

from kvrelay.core.bundle import MANIFEST, PROMPT_FOLDER, Bundle
from kvrelay.core.errors import KvrelayError, UnavailableError, shorten
from kvrelay.core.manifest_checks import MAX_MANIFEST_BYTES, MAX_PROMPT_BYTES
from kvrelay.gateway.attempt import is_task_cancelled
from kvrelay.gateway.fleet.remote_worker import RemoteWorker
from kvrelay.gateway.models.listing import AdapterListing
from kvrelay.rpc.errors import error_from_rpc
from kvrelay.v1.worker_pb2 import GetPromptFilesRequest

logger = logging.getLogger(__name__)

_MAX_BYTES = MAX_MANIFEST_BYTES + MAX_PROMPT_BYTES
_FETCH_SECONDS = 60.0
_RETRY_SECONDS = 5.0


class Version(NamedTuple):
    """The digests of a bundle's fingerprint and of an adapter, which is empty for none."""

    fingerprint: str
    adapter: str


class PromptFiles:
    """Keeps what it has fetched in a temporary folder. `own` is a bundle that need not be."""

    def __init__(self, own: Bundle | None) -> None:
        self._folders = {own.serving_fingerprint.digest: own.path} if own else {}
        self._adapters: dict[str, AdapterListing] = {}
        self._failures: dict[Version, tuple[float, KvrelayError]] = {}
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    async def of(
        self, version: Version, worker: RemoteWorker | None
    ) -> tuple[Path, AdapterListing | None]:
        """A folder that opens as a bundle, and the adapter. `worker` has this version."""
        failed_at, failure = self._failures.get(version, (0.0, None))
        if failure and time.monotonic() - failed_at < _RETRY_SECONDS:
            raise failure.with_traceback(None)
        try:
            if version.fingerprint not in self._folders:
                files = await _fetch(worker, "")
                self._folders[version.fingerprint] = await asyncio.to_thread(self._write, files)
            if version.adapter and version.adapter not in self._adapters:
                (data,) = (await _fetch(worker, version.adapter)).values()
                self._adapters[version.adapter] = AdapterListing(
                    version.adapter, "", **json.loads(data)
                )
        except KvrelayError as error:
            logger.warning("cannot learn the model of %s: %s", worker, error)
            self._failures[version] = time.monotonic(), error
            raise
        return self._folders[version.fingerprint], self._adapters.get(version.adapter)

    def close(self) -> None:
        if self._scratch:
            self._scratch.cleanup()

    def _write(self, files: dict[str, bytearray]) -> Path:
        try:
            self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="kvrelay-")
            folder = Path(tempfile.mkdtemp(dir=self._scratch.name))
            for name, data in files.items():
                parts = PurePosixPath(name).parts
                if name != MANIFEST and (parts[:1] != (PROMPT_FOLDER,) or ".." in parts):
                    raise KvrelayError(f"it sent {shorten(name)}, which is not a prompt file")
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data)
        except OSError as error:
            raise KvrelayError(
                f"cannot keep its tokenizer in a temporary folder: {error}"
            ) from None
        return folder


async def _fetch(worker: RemoteWorker | None, adapter: str) -> dict[str, bytearray]:
    if worker is None:
        raise UnavailableError("its workers have gone")
    files: dict[str, bytearray] = {}
    size = 0
    call = worker.stub.GetPromptFiles(
        GetPromptFilesRequest(adapter=adapter), timeout=_FETCH_SECONDS
    )
    try:
        async for piece in call:
            files.setdefault(piece.name, bytearray()).extend(piece.data)
            if (size := size + len(piece.data)) > _MAX_BYTES:
                raise KvrelayError(f"its prompt files are over the limit of {_MAX_BYTES} bytes")
    except grpc.aio.AioRpcError as error:
        raise error_from_rpc(error, "the worker") from None
    except asyncio.CancelledError:
        if is_task_cancelled():
            raise
        raise UnavailableError("the worker has gone") from None
    finally:
        call.cancel()
    return files
