"""From a runner's arguments to its model, in two stages so that a bad prompt is refused early."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import TypeVar

from kvrelay.core.bundle import BackendName, is_bundle, is_stock_program
from kvrelay.core.encoder_config import Task
from kvrelay.core.errors import InvalidRequestError, ModelError, shorten
from kvrelay.core.resources import usable_cores
from kvrelay.engine.capacity import choose_capacity
from kvrelay.engine.settings import EngineSettings
from kvrelay.hub.bundle_cache import resolve_bundle, resolve_draft_model
from kvrelay.hub.options import ExportOptions
from kvrelay.prompt.chat.template import read_template
from kvrelay.prompt.prompter import Prompter
from kvrelay.runner.session import BackendFactory, Session

log = logging.getLogger("kvrelay.runner")
Choice = TypeVar("Choice", bound=StrEnum)


@dataclass(frozen=True)
class OpenedModel:
    """A model that can check prompts. `start` loads its weights, which is the slow part."""

    prompter: Prompter
    start: Callable[[], Session]


@dataclass(frozen=True)
class ModelSpec:
    """A runner's arguments. With `kv_cache` None, a cache is used wherever the model can."""

    model: str
    backend: BackendName | BackendFactory | None
    export: ExportOptions
    engine: EngineSettings
    kv_cache: bool | None
    chat_template: Path | None = None
    draft_model: str | None = None

    def open(self) -> OpenedModel:
        path = Path(self.model)
        template = read_template(self.chat_template) if self.chat_template else None
        open_model = self._open_stock if is_stock_program(path) else self._open_bundle
        return open_model(path, template)

    def _open_bundle(self, path: Path, template: str | None) -> OpenedModel:
        name, factory = (None, self.backend) if callable(self.backend) else (self.backend, None)
        export = self.export
        if factory and not is_bundle(path):  # an eager export's weights are plain tensors
            export = replace(export, backend=BackendName.EAGER)
        bundle = resolve_bundle(self.model, name, export)
        bundle.config.task.require(Task.GENERATE)
        kv_cache = self.kv_cache is not False
        speculate = self.engine.speculate and kv_cache
        draft_model = resolve_draft_model(self.draft_model, bundle, speculate)
        settings = replace(self.engine, speculate=speculate, draft_model=draft_model)
        capacity = choose_capacity(bundle, settings)
        context = capacity.context
        lowered = context < bundle.config.text.context
        log.log(logging.WARNING if lowered else logging.INFO, "%s", capacity)

        def start() -> Session:
            from kvrelay.runner.engine_session import EngineSession

            return EngineSession(bundle, context, factory, settings, kv_cache)

        prompter = Prompter.from_bundle(bundle, chat_template=template)
        return OpenedModel(prompter.within(context), start)

    def _open_stock(self, path: Path, template: str | None) -> OpenedModel:
        self._check_stock_options(path)
        from kvrelay.backends.stock import load_stock_program
        from kvrelay.runner.stock_session import StockSession, stock_prompter

        program = load_stock_program(path, self.engine.threads or usable_cores())
        if self.kv_cache and not program.has_cache:
            raise ModelError(f"{path} was exported without a KV cache, so --kv-cache cannot apply")
        prompter = stock_prompter(path, program, self.export, template)
        kv_cache = self.kv_cache is not False
        session = StockSession(program, prompter, self.engine.chunk_size, kv_cache)
        return OpenedModel(prompter, lambda: session)

    def _check_stock_options(self, path: Path) -> None:
        if not path.is_file():
            raise ModelError(f"{path} does not exist")
        own = BackendName.EXECUTORCH if path.suffix.lower() == ".pte" else BackendName.EXPORTED
        if self.backend not in (None, own):
            raise ModelError(f"{path} is a finished program, and runs only on the {own} backend")
        names = "params", "dtype", "text_only", "revision", "quantization", "calibration", "base"
        for name in (*names, "kernels"):
            if getattr(self.export, name):
                flag = name.replace("_", "-")
                raise ModelError(f"{path} is a finished program, so --{flag} cannot apply")
        if self.engine.kv_dtype:
            raise ModelError(f"{path} is a finished program, so --kv-dtype cannot apply")
        if self.draft_model:
            raise ModelError(f"{path} is a finished program, so --draft-model cannot apply")
        self.export.check()


def choice(name: str, choices: type[Choice], value: str | None) -> Choice | None:
    try:
        return None if value is None else choices(value)
    except ValueError:
        raise InvalidRequestError(
            f"{name} must be one of {', '.join(choices)}, not {shorten(value)}"
        ) from None
