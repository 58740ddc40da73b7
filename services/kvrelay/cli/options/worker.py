"""The workers' flags, which `kvrelay prefill`, `decode` and `serve` share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from kvrelay.cli.options.flags import flag, parse_size, seconds_flag
from kvrelay.cli.options.server import Backend
from kvrelay.core.adapters import MAX_ADAPTERS, MAX_RANK, ServedAdapter
from kvrelay.core.cache_layout import KVDType
from kvrelay.core.errors import shorten
from kvrelay.engine.settings import EngineSettings
from kvrelay.rpc.settings import StartupError
from kvrelay.worker.settings import DiskSettings, WorkerSettings

Name = Annotated[
    str | None,
    flag("name", "The name in stats, status and logs.", show_default="the role and a random tag"),
]
LocalPrefillTokens = Annotated[
    int,
    flag(
        "local-prefill-tokens",
        "After a prefix cache hit, the decode worker prefills the rest of the prompt itself if "
        "that is at most this many text tokens. 0 turns this off.",
        min=0,
    ),
]
WorkersOnHost = Annotated[
    int,
    flag(
        "workers-on-host",
        "How many workers share this host's or container's memory, which bounds the context.",
        min=1,
    ),
]

KVType = Annotated[
    KVDType | None,
    flag(
        "kv-dtype",
        "The type of the KV cache. float16 takes twice the memory, and is slower on long prompts.",
        show_default="int8; float16 on the eager and exported backends",
    ),
]


Adapters = Annotated[
    list[str] | None,
    flag(
        "adapter",
        "Also serve this LoRA adapter of the model, under the model name NAME. SOURCE is its "
        f"folder or Hugging Face id. Repeat it for up to {MAX_ADAPTERS} adapters, each of rank "
        f"{MAX_RANK} or less.",
        metavar="NAME=SOURCE",
    ),
]


def parse_adapters(values: Sequence[str] | None) -> dict[str, str]:
    """The source of each name that --adapter gives."""
    if len(values or ()) > MAX_ADAPTERS:
        raise StartupError(f"--adapter is given more than {MAX_ADAPTERS} times, which is the limit")
    sources: dict[str, str] = {}
    for value in values or ():
        name, _, source = value.partition("=")
        if not (name and source):
            raise StartupError(
                f"--adapter takes NAME=SOURCE, such as sql=./my-adapter, not {shorten(value)}"
            )
        if not re.fullmatch(r"[\w.:/@+-]{1,128}", name):
            raise StartupError(
                f"an adapter's name takes up to 128 letters, digits and ._-:/@+ not {shorten(name)}"
            )
        if name in sources:
            raise StartupError(f"--adapter gives the name {shorten(name)} twice")
        # A shell leaves the ~ in --adapter=NAME=~/folder alone.
        sources[name] = str(Path(source).expanduser()) if source.startswith("~/") else source
    return sources


@dataclass(frozen=True)
class SpeculationOptions:
    speculate: Annotated[
        Literal["auto", "off"],
        flag(
            "speculate",
            "Use speculative decoding whenever it is faster. It never changes an answer.",
        ),
    ] = "auto"
    draft_model: Annotated[
        str | None,
        flag(
            "draft-model",
            "A much smaller model with the same tokenizer, to draft tokens for speculation.",
            metavar="MODEL",
        ),
    ] = None

    @property
    def enabled(self) -> bool:
        return self.speculate == "auto"


@dataclass(frozen=True)
class EngineOptions:
    backend: Backend = None
    threads: Annotated[
        int | None, flag("threads", "Compute threads.", min=1, show_default="the usable cores")
    ] = None
    kv_cache_size: Annotated[
        int | None,
        flag(
            "kv-cache-size",
            "Memory for the KV pool, such as 512MB. The context is at most what it holds.",
            parser=parse_size,
            metavar="SIZE",
            show_default="up to 1GB, or one context as far as memory allows",
        ),
    ] = None
    kv_dtype: KVType = None
    max_running: Annotated[int, flag("max-running", "The most requests in one batch.", min=1)] = (
        EngineSettings.max_running
    )
    max_waiting: Annotated[
        int, flag("max-waiting", "Requests that may queue before more are refused.", min=0)
    ] = EngineSettings.max_waiting
    spare_rows: Annotated[
        int,
        flag(
            "spare-rows",
            "When callers (API keys, or else connections) share a decode batch, each gets as many "
            "rows as the lightest one needs, and all share this many more. A higher value raises "
            "total throughput and slows light callers.",
            min=0,
        ),
    ] = EngineSettings.spare_rows
    priority_lock: Annotated[
        Path | None,
        flag(
            "priority-lock",
            "Workers on one host that name the same file pause low-priority work while any of them "
            "has normal work.",
            metavar="FILE",
            show_default="none, but `serve` makes one",
        ),
    ] = None
    chunk_size: Annotated[
        int,
        flag(
            "chunk-size",
            "Prompt tokens computed in one step of chunked prefill. A mixture of experts takes up "
            "to four times as many while no answer is waiting.",
            min=1,
        ),
    ] = EngineSettings.chunk_size
    prefix_cache: Annotated[
        bool, flag("prefix-cache/--no-prefix-cache", "Reuse the KV of a shared prompt prefix.")
    ] = True
    kv_disk: Annotated[
        Path | None,
        flag(
            "kv-disk",
            "Also keep the prefix cache in this folder, where it outlives eviction and restarts. "
            "Workers may share one.",
            metavar="DIR",
        ),
    ] = None
    kv_disk_size: Annotated[
        int | None,
        flag(
            "kv-disk-size",
            "The most that --kv-disk holds, for all the workers that share it.",
            parser=parse_size,
            metavar="SIZE",
            show_default=f"{DiskSettings.max_bytes >> 30}GB",
        ),
    ] = None
    hang_seconds: Annotated[
        float, seconds_flag("hang-seconds", "Fail health checks when one step takes this long.")
    ] = WorkerSettings.hang_seconds

    def settings(
        self,
        workers_on_host: int,
        speculate: bool = False,
        draft_model: Path | None = None,
        adapters: tuple[ServedAdapter, ...] = (),
    ) -> EngineSettings:
        return EngineSettings(
            threads=self.threads,
            kv_cache_bytes=self.kv_cache_size,
            kv_dtype=self.kv_dtype,
            max_running=self.max_running,
            max_waiting=self.max_waiting,
            chunk_size=self.chunk_size,
            prefix_cache=self.prefix_cache,
            spare_rows=self.spare_rows,
            priority_lock=self.priority_lock,
            workers_on_host=workers_on_host,
            speculate=speculate,
            draft_model=draft_model,
            adapters=adapters,
        )

    def disk(self) -> DiskSettings | None:
        if self.kv_disk is None:
            if self.kv_disk_size is not None:
                raise StartupError("--kv-disk-size needs --kv-disk")
            return None
        if not self.prefix_cache:
            raise StartupError(
                "--kv-disk keeps the prefix cache, which --no-prefix-cache turns off"
            )
        size = DiskSettings.max_bytes if self.kv_disk_size is None else self.kv_disk_size
        return DiskSettings(self.kv_disk.expanduser(), size)
