"""The catalog of a gateway that runs apart from its workers, and learns its models from them."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kvrelay.core.bundle import Bundle
from kvrelay.core.errors import KvrelayError
from kvrelay.core.settings_file import is_name
from kvrelay.gateway.fleet.pools import Fleet
from kvrelay.gateway.fleet.remote_worker import RemoteWorker
from kvrelay.gateway.models.listing import Listing, ModelState, Naming, Wanted, with_names_kept
from kvrelay.gateway.models.prompt_files import PromptFiles, Version
from kvrelay.gateway.models.registry import Registry
from kvrelay.rpc.reloading import Reloader
from kvrelay.v1.inference_pb2 import WORKER_ROLE_DECODE

# Until then a request for a model whose workers have all gone is told to retry, and not that the
# model is unknown.
_FORGET_SECONDS = 300.0


@dataclass(frozen=True)
class WantedFile:
    path: Path
    read: Callable[[Path], Sequence[Wanted]]


class DiscoveredCatalog:
    """Serves the names in `file` or, without it, all that the workers report.

    `defaults` are then the settings of each. If they have a name, it is that of the only model.
    With a `bundle`, no other model is served, but the workers' adapters are.
    """

    store = None

    def __init__(
        self,
        defaults: Naming,
        bundle: Bundle | None = None,
        file: WantedFile | None = None,
        poll_seconds: float = 0.25,
    ) -> None:
        self.bundle = bundle
        self._defaults = defaults
        self._file = file
        self._poll_seconds = poll_seconds
        self._wanted = file.read(file.path) if file else None
        self._seen: dict[str, tuple[Wanted, float]] = {}
        self._versions: dict[str, Version] = {}  # by name
        self._listings: list[Listing] = []
        self._files = PromptFiles(bundle)

    def watch(self, reloader: Reloader) -> None:
        if file := self._file:

            def reload() -> None:
                self._wanted = file.read(file.path)

            reloader.add([file.path], reload)

    async def start(self, registry: Registry, fleet: Fleet) -> None:
        self._registry, self._fleet = registry, fleet
        await self._update()

    async def follow(self) -> None:
        try:
            while True:
                await asyncio.sleep(self._poll_seconds)
                await self._update()
        finally:
            self._files.close()

    async def _update(self) -> None:
        is_complete = bool(self.bundle or self._wanted) or self._fleet.has_heard_from_each_target
        wanted = self._wanted or self._reported()
        listings = with_names_kept([await self._listing(it) for it in wanted], self._listings)
        if listings != self._listings:
            await self._registry.publish(listings)
            self._listings = listings
        self._registry.is_complete = is_complete

    def _reported(self) -> list[Wanted]:
        now = time.monotonic()
        reported = [it for it in self._each_reported() if is_name(it.naming.name)]
        for wanted in reported:
            earlier, _ = self._seen.get(wanted.naming.name, (wanted, 0.0))
            # If two models claim one name, as for an adapter, the first keeps it while it lasts.
            self._seen[wanted.naming.name] = earlier if earlier in reported else wanted, now
        self._seen = {k: seen for k, seen in self._seen.items() if now - seen[1] < _FORGET_SECONDS}
        found = (wanted for wanted, _ in self._seen.values())
        return sorted(found, key=lambda it: (bool(it.adapter), it.naming.name))

    def _each_reported(self) -> Iterator[Wanted]:
        only = self._defaults.name or (self.bundle.name if self.bundle else "")
        if only:
            yield Wanted(replace(self._defaults, name=only))
        for worker in self._fleet.workers:
            model = "" if only else worker.model
            if model:
                yield Wanted(replace(self._defaults, name=model), model)
            for name in worker.adapters:
                yield Wanted(replace(self._defaults, name=name), model, name)

    async def _listing(self, wanted: Wanted) -> Listing:
        workers = [worker for worker in self._fleet.workers if _version(wanted, worker)]
        version = self._choose(wanted, workers)
        if version is None:
            reason = f"no ready worker runs {wanted.adapter or wanted.model or 'a model'}"
            return Listing(wanted.naming, state=ModelState.DOWN, reason=reason)
        source = next((it for it in workers if it.ready and _version(wanted, it) == version), None)
        try:
            folder, adapter = await self._files.of(version, source)
        except KvrelayError as error:
            return Listing(wanted.naming, state=ModelState.FAILED, reason=str(error))
        self._versions[wanted.naming.name] = version
        adapter = adapter and replace(adapter, base=self._base_name(wanted))
        return Listing(wanted.naming, str(folder), version.fingerprint, adapter)

    def _choose(self, wanted: Wanted, workers: list[RemoteWorker]) -> Version | None:
        """The version that most ready workers have. In a tie, the name stays where it is.

        So a rolling update moves the name halfway through, and one stray worker never does.
        """
        if self.bundle and not wanted.adapter:
            return Version(self.bundle.serving_fingerprint.digest, "")
        current = self._versions.get(wanted.naming.name)
        votes = Counter(
            _version(wanted, worker)
            for worker in workers
            if worker.ready and (worker.encodes or worker.role == WORKER_ROLE_DECODE)
        )
        return max(votes, key=lambda it: (votes[it], it == current, it), default=None)

    def _base_name(self, adapter: Wanted) -> str:
        known = self._wanted or [wanted for wanted, _ in self._seen.values()]
        bases = (it.naming.name for it in known if it.model == adapter.model and not it.adapter)
        return next(bases, adapter.model)


def _version(wanted: Wanted, worker: RemoteWorker) -> Version | None:
    """What the worker would answer with under this name, if anything."""
    if not worker.fingerprint or wanted.model not in ("", worker.model):
        return None
    if wanted.adapter and wanted.adapter not in worker.adapters:
        return None
    return Version(worker.fingerprint.digest, worker.adapters.get(wanted.adapter, ""))
