"""The engine and the runners built on it. Nothing here knows of gRPC.

The names below are imported on first use, so that the command line can read `settings` without
waiting for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvrelay.backends.base import BundleBackend as BundleBackend
    from kvrelay.core.errors import KvrelayError as KvrelayError
    from kvrelay.core.request import Chat as Chat
    from kvrelay.core.request import Detail as Detail
    from kvrelay.core.request import Image as Image
    from kvrelay.core.request import Message as Message
    from kvrelay.core.sampling import Constraint as Constraint
    from kvrelay.core.stats import Stats as Stats
    from kvrelay.models.backend import Backend as Backend
    from kvrelay.runner.image_prefiller import ImagePrefiller as ImagePrefiller
    from kvrelay.runner.local.config import GenerationConfig as GenerationConfig
    from kvrelay.runner.local.interface import Generation as Generation
    from kvrelay.runner.local.interface import Runner as Runner
    from kvrelay.runner.local.llava import LlavaRunner as LlavaRunner
    from kvrelay.runner.local.multimodal import MultimodalRunner as MultimodalRunner
    from kvrelay.runner.local.text import TextLLMRunner as TextLLMRunner
    from kvrelay.runner.text_prefiller import TextPrefiller as TextPrefiller
    from kvrelay.runner.token_generator import TokenGenerator as TokenGenerator

_HOMES = {
    "Backend": "models.backend",
    "BundleBackend": "backends.base",
    "Chat": "core.request",
    "Constraint": "core.sampling",
    "Detail": "core.request",
    "Generation": "runner.local.interface",
    "GenerationConfig": "runner.local.config",
    "Image": "core.request",
    "ImagePrefiller": "runner.image_prefiller",
    "KvrelayError": "core.errors",
    "LlavaRunner": "runner.local.llava",
    "Message": "core.request",
    "MultimodalRunner": "runner.local.multimodal",
    "Runner": "runner.local.interface",
    "Stats": "core.stats",
    "TextLLMRunner": "runner.local.text",
    "TextPrefiller": "runner.text_prefiller",
    "TokenGenerator": "runner.token_generator",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"kvrelay.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(_HOMES)
