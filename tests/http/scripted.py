"""A gateway with no model, whose events and faults a test chooses."""

import asyncio
from contextlib import asynccontextmanager, nullcontext
from types import SimpleNamespace

from prometheus_client import CollectorRegistry

from kvrelay.core.encoder_config import Task
from kvrelay.core.job import FinishReason
from kvrelay.core.request import ToolCall
from kvrelay.gateway.account import Accounts
from kvrelay.gateway.admission import Admission
from kvrelay.gateway.front import Front
from kvrelay.gateway.keys import ApiKeys
from kvrelay.gateway.metrics import GatewayMetrics, ModelMetrics
from kvrelay.gateway.models.listing import Listing, Naming
from kvrelay.gateway.models.loading import Loader
from kvrelay.gateway.models.registry import Registry, ServedModel
from kvrelay.gateway.settings import GatewaySettings
from kvrelay.output.events import Delta, Summary, ToolCallDelta, Usage

USAGE = Usage(prompt_tokens=70, generated_tokens=9, cached_tokens=64, reasoning_tokens=3)
CALLS = (
    ToolCall("call_1", "weather", '{"city": "Łódź"}'),
    ToolCall("call_2", "weather", '{"city": "Oslo"}'),
)
# One token can end a thought and begin the text, or end one call and begin the next.
THOUGHT = (Delta("", (1,), reasoning="Two "), Delta("", (1,), reasoning="cities"))
TEXT = (Delta("One", (1,), reasoning="."), Delta("", (1,)), Delta(" moment.\u2028", (1,)))
CALLING = tuple(
    Delta("", (1,), tool_calls=pieces)
    for pieces in [
        (ToolCallDelta(0, "call_1", "weather"),),
        (ToolCallDelta(0, arguments='{"city": "Łó'),),
        (ToolCallDelta(0, arguments='dź"}'), ToolCallDelta(1, "call_2", "weather", '{"city"')),
        (ToolCallDelta(1, arguments=': "Oslo"}'),),
    ]
)


class ScriptedGateway:
    """`before` and `after` the texts: None, an error to raise, or "hang"."""

    model_name = "scripted"
    prompter = SimpleNamespace(accepts_images=False)
    settings = GatewaySettings()
    bundle = SimpleNamespace(config=SimpleNamespace(task=Task.GENERATE, vision=None))

    def __init__(self):
        shared = GatewayMetrics(CollectorRegistry())
        self.metrics = ModelMetrics(shared, self.model_name)
        admission, calls = Admission(128, 1 << 30), SimpleNamespace(draining=False)
        models = Registry(Loader(None, self.settings, shared, admission, calls))
        models.models = [ServedModel(Listing(Naming(self.model_name)), self)]
        accounts = Accounts(ApiKeys(), shared)
        self.front = Front(self.settings, accounts, admission, models, None, None, shared, calls)
        self.before = self.after = None
        self.texts = ["one", " two"]
        self.deltas = []
        self.summary = Summary(FinishReason.STOP, Usage(3, 2, 0), None, 0, "id")
        self.room = nullcontext()
        self.hanging, self.left = asyncio.Event(), asyncio.Event()

    def says(self, *deltas, ending=FinishReason.STOP, calls=()):
        self.texts, self.deltas = [], deltas
        self.summary = Summary(ending, USAGE, None, 0, "id", tuple(calls))

    def receipt_for(self, requests):
        return SimpleNamespace(fields=lambda: {"system_fingerprint": "fp_0", "receipt": "kvr1;"})

    @asynccontextmanager
    async def generate(self, request, receipt):
        try:
            async with self.room:
                await self._act(self.before)
                yield self._events()
        finally:
            self.left.set()

    async def _events(self):
        for text in self.texts:
            await asyncio.sleep(0)
            yield Delta(text, (1,))
        for delta in self.deltas:
            await asyncio.sleep(0)
            yield delta
        await self._act(self.after)
        yield self.summary

    async def _act(self, step):
        if step == "hang":
            self.hanging.set()
            await asyncio.Future()
        if step:
            raise step
