"""How much an engine may use and hold."""

from dataclasses import dataclass, replace
from pathlib import Path

from kvrelay.core.adapters import ServedAdapter
from kvrelay.core.bundle import BackendName, Bundle
from kvrelay.core.cache_layout import KVDType
from kvrelay.core.config import TextConfig
from kvrelay.core.errors import InvalidRequestError

DEFAULT_KV_CACHE_BYTES = 1 << 30
_MOST_STRETCH = 4  # of a chunk, since a request that arrives waits for the step to end


@dataclass(frozen=True)
class EngineSettings:
    """`threads` defaults to every usable CPU. The pool defaults to 1 GiB, or one context if larger.

    `chunk_size` is the most prompt positions in one step; 1 is sequential prefill. For a
    mixture of experts, see `prompt_chunk`.
    `spare_rows` are the answers in a step beyond an equal number for each caller.
    `workers_on_host` share the memory that bounds a default pool, and with it the context.
    Processes with one `priority_lock` file pause low-priority work for each other's normal work.
    `draft_model` is the folder of a bundle, which is used only where the engine speculates.
    Without `free_windows`, layers with a sliding window keep KV for every position.
    `kv_dtype` defaults to int8, except on the backends that quantize nothing; see `for_bundle`.
    `adapters` run beside the model, for the prompts that name their digests.
    """

    threads: int | None = None
    kv_cache_bytes: int | None = None
    max_running: int = 64
    max_waiting: int = 64
    chunk_size: int = 128
    prefix_cache: bool = True
    spare_rows: int = 4
    workers_on_host: int = 1
    priority_lock: Path | None = None
    speculate: bool = True
    draft_model: Path | None = None
    free_windows: bool = True
    kv_dtype: KVDType | None = None
    adapters: tuple[ServedAdapter, ...] = ()

    def __post_init__(self) -> None:
        least = dict.fromkeys(("threads", "max_running", "chunk_size", "workers_on_host"), 1)
        least |= {"max_waiting": 0, "spare_rows": 0}
        for name, bound in least.items():
            value = getattr(self, name)
            if value is not None and value < bound:
                raise InvalidRequestError(f"{name} must be at least {bound}, not {value}")

    def prompt_chunk(self, text: TextConfig) -> int:
        """The chunk of a step that keeps no answer waiting.

        Each expert gets only a part of the rows, and needs about as many as a dense layer does to
        pay for reading its weights.
        """
        parts = max((each.count // each.chosen for each in text.experts.values()), default=1)
        return self.chunk_size * min(parts, _MOST_STRETCH, self.chunk_size)

    def for_bundle(self, bundle: Bundle) -> "EngineSettings":
        """With the KV type decided. Unquantized backends are for matching transformers closely."""
        is_quantized = bundle.backend is BackendName.EXECUTORCH
        usual = KVDType.INT8 if is_quantized else KVDType.FLOAT16
        return replace(self, kv_dtype=self.kv_dtype or usual)
