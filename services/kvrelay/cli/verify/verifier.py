"""Judges saved lines, by sending each to the gateway's own HTTP routes in this process."""

import asyncio
import json
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from enum import StrEnum
from functools import partial
from typing import NamedTuple, NoReturn

import httpx
from prometheus_client import CollectorRegistry

from kvrelay.cli.batch.lines import Json, Place
from kvrelay.cli.verify.answers import Answer, answer_in, as_streamed
from kvrelay.cli.verify.departures import first_departure
from kvrelay.cli.verify.drafting import SavedSpeculator
from kvrelay.cli.verify.lines import SavedExchange, read_exchange
from kvrelay.cli.verify.local_gateway import LocalGateway, Replay, current_replay
from kvrelay.core.errors import InvalidRequestError, KvrelayError, ModelError, shorten
from kvrelay.core.version import VERSION
from kvrelay.engine.async_engine import AsyncEngine
from kvrelay.engine.engine import Engine
from kvrelay.gateway.account import Accounts
from kvrelay.gateway.admission import Admission
from kvrelay.gateway.fleet.pools import Fleet, WorkerPool
from kvrelay.gateway.front import Front
from kvrelay.gateway.http.app import build_app
from kvrelay.gateway.keys import ApiKeys
from kvrelay.gateway.metrics import GatewayMetrics
from kvrelay.gateway.models.listing import AdapterListing, Listing, Naming
from kvrelay.gateway.models.loading import Loader
from kvrelay.gateway.models.registry import Registry
from kvrelay.gateway.receipts import adapter_id
from kvrelay.gateway.settings import GatewaySettings
from kvrelay.rpc.calls import CallTracker
from kvrelay.v1 import inference_pb2 as pb

# Lines that share the engine's steps. With up to 8 answers of each, they all fit one batch.
_AT_ONCE = 8
_READ_AHEAD = 64  # lines, so that a long answer keeps no others from beginning


class Outcome(StrEnum):
    VERIFIED = "verified"
    DIFFERS = "differs"
    UNVERIFIABLE = "cannot be verified"


class Result(NamedTuple):
    """`detail` says where the answer departs, or why it could not be checked."""

    outcome: Outcome
    detail: str = ""


class Verifier:
    """`names` has the served name of each adapter by its id, and that of the base under ""."""

    def __init__(self, http: httpx.AsyncClient, engine: AsyncEngine, names: dict[str, str]) -> None:
        self.tokens = 0  # computed so far
        self._http = http
        self._engine = engine
        self._names = names

    async def check_all(
        self, lines: Iterable[tuple[Place, bytes]]
    ) -> AsyncIterator[tuple[Place, Result]]:
        """Check several lines at a time, and give their results in order."""
        pending: deque[tuple[Place, asyncio.Task[Result]]] = deque()
        try:
            for place, raw in lines:
                pending.append((place, asyncio.create_task(self.check(raw))))
                running = [task for _, task in pending if not task.done()]
                if len(running) >= _AT_ONCE:
                    await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                while pending and (pending[0][1].done() or len(pending) >= _READ_AHEAD):
                    yield pending[0][0], await pending.popleft()[1]
            while pending:
                yield pending[0][0], await pending.popleft()[1]
        finally:
            for _, task in pending:
                task.cancel()

    async def check(self, raw: bytes) -> Result:
        try:
            saved = read_exchange(raw)
            departure = first_departure(saved.answer, await self._own_answer(saved))
        except KvrelayError as error:
            return Result(Outcome.UNVERIFIABLE, str(error))
        if departure is None:
            return Result(Outcome.VERIFIED)
        if not (bundle := self._engine.engine.bundle).is_batch_invariant:
            cause = f"the {bundle.backend} backend repeats only to within rounding"
            return Result(Outcome.UNVERIFIABLE, f"{cause}, and it departs at {departure}")
        if (release := saved.receipt.release) != VERSION:
            departure += f"; the receipt is from kvrelay {shorten(release)}, and this is {VERSION}"
        return Result(Outcome.DIFFERS, departure)

    async def _own_answer(self, saved: SavedExchange) -> Answer:
        replay = Replay(saved.answer.choices, on_token=self._count_token)
        current_replay.set(replay)
        # With no such adapter, the base refuses the receipt and says so.
        body = saved.body | {"model": self._names.get(saved.receipt.adapter, self._names[""])}
        body |= {"priority": 0, "service_tier": None}
        text = json.dumps(body, ensure_ascii=False, separators=(",", ":"))
        response = await self._http.post(saved.url, content=text.encode(errors="backslashreplace"))
        reply: Json = response.json()
        if not response.is_success:
            raise InvalidRequestError(reply["error"]["message"])
        own = answer_in(reply)
        choices = zip(saved.answer.choices, own.choices, replay.followers.values(), strict=False)
        for theirs, ours, follower in choices:
            if len(theirs.calls) == len(follower.calls) > len(ours.calls):
                ours.calls.append(as_streamed(theirs.calls[-1], *follower.calls[-1]))
        return own

    def _count_token(self) -> None:
        self.tokens += 1


@asynccontextmanager
async def open_verifier(
    engine: Engine, chat_template: str | None = None
) -> AsyncIterator[Verifier]:
    """Serve the engine's model and its adapters to this process alone. No port is opened."""
    speculator = engine.speculator = SavedSpeculator(engine)
    async with AsyncEngine(engine) as running:
        front = _front(partial(LocalGateway, running, speculator))
        listings = _listings(engine, chat_template)
        await front.models.publish(list(listings.values()))
        for model in front.models.models:
            if model.gateway is None:
                raise ModelError(model.listing.reason)
        names = {id: listing.naming.name for id, listing in listings.items()}
        transport = httpx.ASGITransport(build_app(front))
        async with httpx.AsyncClient(
            transport=transport, base_url="http://localhost", trust_env=False
        ) as http:
            yield Verifier(http, running, names)


def _listings(engine: Engine, chat_template: str | None) -> dict[str, Listing]:
    bundle = engine.bundle
    place = str(bundle.path), bundle.serving_fingerprint.digest
    listings = {"": Listing(Naming(bundle.name, chat_template=chat_template), *place)}
    for adapter in engine.adapters:
        naming = Naming(f"{bundle.name}+{adapter.name}", chat_template=chat_template)
        own = AdapterListing(adapter.digest, bundle.name, **adapter.own_settings())
        listings[adapter_id(adapter.digest)] = Listing(naming, *place, own)
    return listings


def _front(gateway_type: Callable[..., LocalGateway]) -> Front:
    """A gateway's front with no keys and no workers."""
    settings, registry = GatewaySettings(), CollectorRegistry()
    fleet = Fleet(
        *(
            WorkerPool(role, [], _no_worker)
            for role in (pb.WORKER_ROLE_PREFILL, pb.WORKER_ROLE_DECODE)
        )
    )
    metrics = GatewayMetrics(registry)
    calls = CallTracker("gateway", settings.unread_seconds, registry)
    admission = Admission(settings.max_requests, settings.max_held_bytes)
    models = Registry(Loader(fleet, settings, metrics, admission, calls, gateway_type))
    accounts = Accounts(ApiKeys(), metrics)
    return Front(settings, accounts, admission, models, fleet, fleet.decode, metrics, calls)


def _no_worker(role: object, address: str) -> NoReturn:
    raise AssertionError("a pool with no addresses connects to none")
