"""Makes the request path of one listing: its bundle's prompter, and its view of the workers."""

import asyncio
import copy
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakValueDictionary

from kvrelay.core.bundle import PROMPT_FOLDER, Bundle
from kvrelay.core.errors import BundleError
from kvrelay.core.prompt_settings import PromptSettings
from kvrelay.core.sampling_defaults import describe, sampling_defaults
from kvrelay.gateway.admission import Admission
from kvrelay.gateway.encoding import EncodingGateway
from kvrelay.gateway.failover import GatewayState
from kvrelay.gateway.fleet.pools import Fleet
from kvrelay.gateway.fleet.remote_worker import RemoteWorker
from kvrelay.gateway.gateway import Gateway
from kvrelay.gateway.metrics import GatewayMetrics, ModelMetrics
from kvrelay.gateway.models.listing import Listing
from kvrelay.gateway.quarantine import Quarantine
from kvrelay.gateway.settings import GatewaySettings
from kvrelay.prompt.encoder_prompter import EncoderPrompter
from kvrelay.prompt.prompter import Prompter
from kvrelay.rpc.calls import CallTracker

logger = logging.getLogger(__name__)

AnyGateway = Gateway | EncodingGateway


@dataclass
class Loader:
    """What every model of a gateway shares."""

    fleet: Fleet
    settings: GatewaySettings
    metrics: GatewayMetrics
    admission: Admission
    calls: CallTracker
    gateway_type: Callable[..., Gateway] = Gateway

    def __post_init__(self) -> None:
        # A tokenizer takes many times an adapter's memory, so a base and its adapters share one.
        self._prompters: WeakValueDictionary[object, Prompter] = WeakValueDictionary()

    async def load(self, listing: Listing) -> AnyGateway:
        bundle, prompter = await asyncio.to_thread(self._read, listing)
        fingerprint, naming = bundle.serving_fingerprint, listing.naming
        adapter = listing.adapter.digest if listing.adapter else ""

        def runs_it(worker: RemoteWorker) -> bool:
            is_ours = not listing.workers or worker.address in listing.workers
            has_adapter = not adapter or adapter in worker.adapters.values()
            return worker.fingerprint == fingerprint and is_ours and has_adapter

        settings = replace(
            self.settings, max_requests=naming.max_requests or self.settings.max_requests
        )
        metrics = ModelMetrics(self.metrics, naming.name)
        state = GatewayState(bundle, self.fleet.where(runs_it), settings, metrics, Quarantine())
        if isinstance(prompter, EncoderPrompter):
            return EncodingGateway(naming.name, prompter, state, self.admission, self.calls)
        return self.gateway_type(naming.name, adapter, prompter, state, self.admission, self.calls)

    def _read(self, listing: Listing) -> tuple[Bundle, Prompter | EncoderPrompter]:
        assert listing.bundle
        bundle = Bundle.open(Path(listing.bundle), only=PROMPT_FOLDER)
        if bundle.serving_fingerprint.digest != listing.fingerprint:
            raise BundleError(f"the bundle {bundle.path} was replaced while it was being loaded")
        bundle.verify(PROMPT_FOLDER)
        if bundle.config.encoder:
            return bundle, EncoderPrompter(bundle.config, bundle.prompt_folder)
        return bundle, self._prompter(bundle, listing)

    def _prompter(self, bundle: Bundle, listing: Listing) -> Prompter:
        naming, adapter = listing.naming, listing.adapter
        template, own = naming.chat_template, adapter.prompt_settings if adapter else None
        key = listing.bundle, listing.fingerprint, template, own
        if shared := self._prompters.get(key):
            prompter = copy.copy(shared)
        else:
            settings = PromptSettings.from_json(own) if own else None
            prompter = Prompter.from_bundle(bundle, chat_template=template, settings=settings)
            self._prompters[key] = prompter
            prompter.warm()
        config = (adapter and adapter.generation_config) or bundle.generation_config
        prompter.sampling_defaults = sampling_defaults(config, naming.sampling_overrides)
        logger.info("%s: sampling defaults: %s", naming.name, describe(prompter.sampling_defaults))
        if not (bundle.reader_version or config):
            logger.info(
                "this bundle does not hold the model's own sampling defaults; "
                "give --sampling-defaults, or export the model again"
            )
        return prompter
