"""The models that are wanted, and the names that each is served under."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from kvrelay.cli.options.models import ModelSpec
from kvrelay.cli.serving.group import WorkerGroup
from kvrelay.cli.serving.plan import ModelPlan
from kvrelay.gateway.models.listing import Listing, ModelState


@dataclass(eq=False)
class Entry:
    """One wanted model. Until it has a `plan`, `name` and `group` are from before any reload."""

    spec: ModelSpec
    name: str
    group: WorkerGroup | None = None
    plan: ModelPlan | None = None
    failure: str = ""
    planning: asyncio.Task[None] | None = None

    def listings(self) -> Iterator[Listing]:
        """The model's, and then its adapters'."""
        spec, plan = self.spec, self.plan
        naming = replace(spec.naming, name=self.name)
        if not (plan and self.group):
            state = ModelState.FAILED if self.failure else ModelState.LOADING
            for each in naming, *(adapter.naming for adapter in spec.adapters):
                yield Listing(each, state=state, reason=self.failure)
            return
        base = as_of(Listing(naming, str(plan.bundle.path), plan.workers.fingerprint), self.group)
        yield base
        for own, adapter in zip(spec.adapters, plan.adapters, strict=True):
            if isinstance(adapter, str):
                yield Listing(own.naming, state=ModelState.FAILED, reason=adapter)
            else:
                yield replace(base, naming=own.naming, adapter=replace(adapter, base=self.name))


def name_by_bundles(entries: Sequence[Entry]) -> None:
    """A model with no name takes its bundle's, or stays under its source if that is ambiguous."""
    for entry in entries:
        if entry.plan and not entry.spec.naming.name:
            others = [it for it in entries if it is not entry]
            taken = {it.spec.source for it in others}
            taken |= {it.plan.bundle.name if it.plan else it.name for it in others}
            taken |= {adapter.naming.name for it in entries for adapter in it.spec.adapters}
            name = entry.plan.bundle.name
            entry.name = entry.spec.source if name in taken else name


def as_of(listing: Listing, group: WorkerGroup) -> Listing:
    """The listing, on the workers of `group` as they are now."""
    listing = replace(listing, workers=group.addresses, on_demand=group.on_demand)
    return replace(listing, state=group.state, reason=group.reason)
