"""The runners: one conversation at a time, in the caller's process.

The names below are imported on first use, so that a bad prompt is refused before torch loads.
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
    from kvrelay.engine.image_prefiller import ImagePrefiller as ImagePrefiller
    from kvrelay.engine.text_prefiller import TextPrefiller as TextPrefiller
    from kvrelay.engine.token_generator import TokenGenerator as TokenGenerator
    from kvrelay.models.backend import Backend as Backend
    from kvrelay.runner.encoders import Embedder as Embedder
    from kvrelay.runner.encoders import Reranker as Reranker
    from kvrelay.runner.interface import Generation as Generation
    from kvrelay.runner.interface import GenerationConfig as GenerationConfig
    from kvrelay.runner.interface import Runner as Runner
    from kvrelay.runner.interface import Stats as Stats
    from kvrelay.runner.runners import LlavaRunner as LlavaRunner
    from kvrelay.runner.runners import MultimodalRunner as MultimodalRunner
    from kvrelay.runner.runners import TextLLMRunner as TextLLMRunner

_HOMES = {
    "Backend": "models.backend",
    "BundleBackend": "backends.base",
    "Chat": "core.request",
    "Constraint": "core.sampling",
    "Detail": "core.request",
    "Embedder": "runner.encoders",
    "Generation": "runner.interface",
    "GenerationConfig": "runner.interface",
    "Image": "core.request",
    "ImagePrefiller": "engine.image_prefiller",
    "KvrelayError": "core.errors",
    "LlavaRunner": "runner.runners",
    "Message": "core.request",
    "MultimodalRunner": "runner.runners",
    "Reranker": "runner.encoders",
    "Runner": "runner.interface",
    "Stats": "runner.interface",
    "TextLLMRunner": "runner.runners",
    "TextPrefiller": "engine.text_prefiller",
    "TokenGenerator": "engine.token_generator",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"kvrelay.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(_HOMES)
