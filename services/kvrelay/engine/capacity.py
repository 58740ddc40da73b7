"""Chooses the context that an engine serves and the size of its KV pool, and says why."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from pathlib import Path

from kvrelay.core import limits
from kvrelay.core.bundle import PACKED_WEIGHTS, TABLES, Bundle
from kvrelay.core.cache_layout import BLOCK_SIZE, CacheLayout, GroupKind, KVDType, blocks_for
from kvrelay.core.config import ModelConfig
from kvrelay.core.errors import ModelError
from kvrelay.core.resources import usable_memory
from kvrelay.engine.settings import DEFAULT_KV_CACHE_BYTES, EngineSettings

_GIB = 1 << 30
WORKERS_PART = 0.8  # the rest is for the gateway and the system
_PROCESS_BYTES = _GIB  # beside weights and KV: libraries, rotary tables, activations and images
_USUAL_PROCESS_BYTES = _GIB // 2  # the same, between its largest requests
_CONTEXT_STEP = 4096  # like machines report slightly different totals
_DEFAULT_IMAGES = 4
_DRAFT_WINDOW = 2048
_DRAFT_SLOTS = 4  # with more answers in a step, their rows cost too much for a draft model to pay
_DRAFT_POOL_BYTES = 256 * limits.MIB


@dataclass(frozen=True)
class Capacity:
    """The context that an engine serves, and the blocks of its pool.

    `context` can be less than the bundle's, which stays as it is because the rotary tables depend
    on it. Blocks past `usual_blocks`, if given, are for long requests and not the prefix cache.
    """

    context: int
    blocks: int
    reason: str
    usual_blocks: int | None = None

    def __str__(self) -> str:
        return f"the context is {self.context:,} positions: {self.reason}"


class Footprint:
    """The most blocks that one sequence holds at a time, by its length and its images."""

    def __init__(self, config: ModelConfig, settings: EngineSettings) -> None:
        text = config.text
        context = text.context if settings.free_windows else None
        self.layout = CacheLayout(text.layers, settings.kv_dtype or KVDType.INT8, context)
        # A window group holds its window and a chunk, which need not begin with a block.
        self.chunk_blocks = blocks_for(settings.prompt_chunk(config.text)) + 1
        self._config = config

    def by_group(self, positions: int, images: int) -> list[int]:
        counts = []
        for group in self.layout.groups:
            match group.kind:
                case GroupKind.FULL:
                    count = blocks_for(positions)
                case GroupKind.WINDOW:
                    count = min(blocks_for(positions), group.window_blocks + self.chunk_blocks)
                case GroupKind.CROSS:
                    count = cross_blocks(self._config, images)
                case GroupKind.RECURRENT:
                    count = self.layout.state_blocks
            counts.append(count)
        return counts

    def blocks(self, positions: int, images: int) -> int:
        return sum(self.by_group(positions, images))

    def size(self, positions: int, images: int) -> int:
        """The bytes of a pool that holds one such sequence."""
        return self.blocks(positions, images) * self.layout.block_bytes

    def longest(self, blocks: int, images: int) -> int:
        """The most positions, in whole blocks and up to the model's context, that `blocks` hold."""
        lengths = range(BLOCK_SIZE, self._config.text.context + BLOCK_SIZE, BLOCK_SIZE)
        return BLOCK_SIZE * bisect_right(lengths, blocks, key=lambda it: self.blocks(it, images))


def tile_slots(config: ModelConfig, images: int) -> int:
    """Under cross-attention, each image takes `max_tiles` slots for tiles, real or padding."""
    if config.vision is None or not config.text.cross_layers:
        return 0
    return images * int(config.vision.options["max_tiles"])


def cross_blocks(config: ModelConfig, images: int) -> int:
    """How many blocks hold every cross-attention layer's KV for this many images."""
    keys = tile_slots(config, images) * (config.vision.positions_per_tile if config.vision else 0)
    return -(-blocks_for(keys) * len(config.text.cross_layers) // len(config.text.kv_layers))


def choose_capacity(bundle: Bundle, settings: EngineSettings) -> Capacity:
    """Raises ModelError for a pool that holds nothing, or less than --max-seq-length asked for."""
    footprint = Footprint(bundle.config, settings.for_bundle(bundle))
    if settings.kv_cache_bytes is not None:
        return _within_pool(bundle, footprint, settings.kv_cache_bytes)
    context, reason = _within_memory(bundle, footprint, settings)
    largest = footprint.blocks(context, _DEFAULT_IMAGES)
    default = DEFAULT_KV_CACHE_BYTES // footprint.layout.block_bytes
    usual = min(default, settings.max_running * largest)
    return Capacity(context, max(largest, usual), reason, usual_blocks=usual)


def group_bytes(bundle: Bundle, settings: EngineSettings) -> int:
    """About the memory of a model's `workers_on_host` workers, once their pools have filled."""
    shared, own = _weights_bytes([bundle], settings)
    own += _USUAL_PROCESS_BYTES
    if not bundle.config.encoder:
        capacity = choose_capacity(bundle, settings)
        block_bytes = Footprint(bundle.config, settings.for_bundle(bundle)).layout.block_bytes
        own += (capacity.usual_blocks or capacity.blocks) * block_bytes
    return shared + own * settings.workers_on_host


def _weights_bytes(bundles: list[Bundle], settings: EngineSettings) -> tuple[int, int]:
    """What a host's workers map one copy of, and what each loads for itself.

    Embedding tables are left out: they are mapped, and only the rows in use are resident.
    """
    files = [(name, it.size) for each in bundles for name, it in each.files.items()]
    shared = sum(size for name, size in files if name == PACKED_WEIGHTS)
    adapters = sum(each.size for each in settings.adapters)
    return shared, sum(size for name, size in files if name != TABLES) - shared + adapters


def whole_layout(bundle: Bundle, dtype: KVDType | None = None) -> CacheLayout:
    """The layout of an engine that keeps every position. No other has larger blocks."""
    return _whole_footprint(bundle, dtype).layout


def pool_bytes(bundle: Bundle, context: int, images: int, dtype: KVDType | None = None) -> int:
    """The size of a pool that keeps every position of one sequence, with its images and state."""
    return _whole_footprint(bundle, dtype).size(context, images)


def _whole_footprint(bundle: Bundle, dtype: KVDType | None) -> Footprint:
    settings = EngineSettings(free_windows=False, kv_dtype=dtype).for_bundle(bundle)
    return Footprint(bundle.config, settings)


def draft_capacity(draft: Bundle) -> tuple[int, int]:
    """How many of an answer's last positions a draft model keeps, and for how many answers."""
    window = min(draft.config.text.context, _DRAFT_WINDOW)
    return window, min(max(_DRAFT_POOL_BYTES // _slot_bytes(draft, window), 1), _DRAFT_SLOTS)


def _slot_bytes(draft: Bundle, window: int) -> int:
    """One answer's KV in a draft model. Guesses advance a second copy of any recurrent state."""
    return pool_bytes(draft, window, 0) + pool_bytes(draft, 0, 0)


def _within_pool(bundle: Bundle, footprint: Footprint, size: int) -> Capacity:
    whole, blocks = bundle.config.text.context, size // footprint.layout.block_bytes
    # An answer may run to the end of the context, so a long one must not crowd out its images.
    needed = footprint.size(whole, 1 if bundle.context_was_chosen else limits.MAX_IMAGES)
    if size >= needed:
        return Capacity(whole, blocks, _origin(bundle))
    if bundle.context_was_chosen:
        raise ModelError(
            f"a KV pool of {size:,} bytes is smaller than one context of {whole} positions, "
            f"which takes {needed:,}; raise --kv-cache-size, or export with a lower "
            "--max-seq-length or none"
        )
    if size < (least := footprint.size(1, images=1)):
        raise ModelError(
            f"a KV pool of {size:,} bytes is too small for any context: the shortest takes "
            f"{least:,}; raise --kv-cache-size"
        )
    beside_one, beside_all = (footprint.longest(blocks, it) for it in (1, limits.MAX_IMAGES))
    half = footprint.longest(blocks // 2, images=0)
    context = max(min(beside_one, half), beside_all)  # images get up to half of the pool
    if context >= whole:
        return Capacity(whole, blocks, _origin(bundle))
    reason = f"what the KV pool holds; the bundle's {whole:,} need --kv-cache-size {_size(needed)}"
    return Capacity(context, blocks, reason)


def _within_memory(
    bundle: Bundle, footprint: Footprint, settings: EngineSettings
) -> tuple[int, str]:
    whole, memory, workers = bundle.config.text.context, usable_memory(), settings.workers_on_host
    bundles, draft_pool = [bundle], 0
    if settings.speculate and settings.draft_model:
        bundles.append(draft := Bundle.open(Path(settings.draft_model)))
        window, slots = draft_capacity(draft)
        draft_pool = slots * _slot_bytes(draft, window)
    shared, loaded = _weights_bytes(bundles, settings)
    weights, own = shared + loaded, loaded + draft_pool + _PROCESS_BYTES
    spare = (int(memory * WORKERS_PART) - shared) // workers - own
    is_tight = spare < DEFAULT_KV_CACHE_BYTES
    spare = max(spare, DEFAULT_KV_CACHE_BYTES)  # a shorter context would not shrink the pool
    needed = footprint.size(whole, _DEFAULT_IMAGES)
    if needed <= spare:
        return whole, _origin(bundle)
    if bundle.context_was_chosen:
        return whole, f"{_origin(bundle)}; its {_size(needed)} of KV may not fit in memory"
    blocks = spare // footprint.layout.block_bytes
    positions = max(footprint.longest(blocks, _DEFAULT_IMAGES), BLOCK_SIZE)
    fitting = positions // _CONTEXT_STEP * _CONTEXT_STEP or positions
    sharing = f", shared by {workers} workers," if workers > 1 else ""
    effect = "may not hold even that" if is_tight else "allows no more"
    return min(fitting, whole), (
        f"memory of {_size(memory)}{sharing} {effect} beside {_size(weights)} of weights; the "
        f"model's {whole:,} need {_size(needed)} of KV, so add memory, or choose a context with "
        "--max-seq-length or a worker's --kv-cache-size"
    )


def _origin(bundle: Bundle) -> str:
    """Why the bundle has the context that it has."""
    if bundle.context_was_chosen:
        return "set by --max-seq-length, without which an export has the model's own"
    if not bundle.reader_version:
        return "the model's own, up to the 8,192 that a bundle with no reader_version can have"
    return "the model's own"


def _size(size: int) -> str:
    """Write a size as --kv-cache-size takes it, rounded up."""
    if size < _GIB:
        return f"{math.ceil(size / limits.MIB)}MB"
    return f"{math.ceil(size * 10 / _GIB) / 10:g}GB"
