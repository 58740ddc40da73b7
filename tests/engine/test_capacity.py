"""The context that an engine serves, and the reason that it gives."""

import re
from dataclasses import replace

import pytest

from kvrelay.cli.options.flags import parse_size
from kvrelay.core import limits
from kvrelay.core.bundle import PACKED_WEIGHTS, TABLES, FileRecord
from kvrelay.core.errors import ModelError
from kvrelay.engine import capacity
from kvrelay.engine.capacity import cross_blocks, whole_layout
from kvrelay.engine.settings import EngineSettings

GIB = 1 << 30
WHOLE = 131_072
POSITION = 1 << 17  # bytes of KV, as in Llama 3.1 8B: the whole context takes 16 GiB
ASKED = {"export_flags": [f"--max-seq-length={WHOLE}"]}


@pytest.fixture
def bundle(bundle_of):
    """Only a manifest, for a model with 4 GiB of weights."""
    tiny = bundle_of("llama", "eager")
    text = tiny.config.text
    layers = text.layers * (POSITION // text.cache.position_bytes)
    config = replace(tiny.config, text=replace(text, context=WHOLE, layers=layers))
    assert config.text.cache.position_bytes == POSITION
    return replace(tiny, config=config, files={"weights": FileRecord(4 * GIB, "")})


@pytest.fixture
def choose(monkeypatch):
    def choose(bundle, gib=64, **settings):
        monkeypatch.setattr(capacity, "usable_memory", lambda: int(gib * GIB))
        return capacity.choose_capacity(bundle, EngineSettings(**settings))

    return choose


def with_context(bundle, context, **changes):
    config = replace(bundle.config, text=replace(bundle.config.text, context=context))
    return replace(bundle, config=config, **changes)


@pytest.mark.parametrize(
    ("gib", "workers", "context", "reason"),
    [
        (64, 1, WHOLE, "the model's own"),
        (64, 2, WHOLE, "the model's own"),
        (64, 4, 61_440, "memory of 64GB, shared by 4 workers, allows no more beside 4GB"),
        (16, 1, 61_440, "the model's 131,072 need 16GB of KV, so add memory"),
        (15.9, 1, 61_440, "allows no more"),
        (4, 3, 8192, "may not hold even that"),
    ],
)
def test_by_default_memory_bounds_the_context(bundle, choose, gib, workers, context, reason):
    chosen = choose(bundle, gib, workers_on_host=workers)
    assert (chosen.context, chosen.blocks * 64) == (context, context)
    assert reason in chosen.reason


def test_a_context_is_not_cut_to_less_than_the_pool_holds_anyway(bundle, choose):
    text = bundle.config.text
    text = replace(text, layers=text.layers[: len(text.layers) // 8])
    light = replace(bundle, config=replace(bundle.config, text=text))
    chosen = choose(light, gib=6, workers_on_host=2)
    assert (chosen.context, chosen.blocks * 64) == (65_536, 65_536)
    assert choose(with_context(light, 32_768), gib=6).reason == "the model's own"


def test_mapped_tables_take_no_memory_from_the_context(bundle, choose):
    files = bundle.files | {TABLES: FileRecord(5 * GIB, "")}
    assert choose(replace(bundle, files=files), gib=16) == choose(bundle, gib=16)


@pytest.mark.parametrize(
    ("mapped", "copied", "context"), [(4, 0, 86_016), (3, 1, 81_920), (0, 4, 61_440)]
)
def test_workers_share_mapped_weights_and_each_copy_the_rest(
    bundle, choose, mapped, copied, context
):
    sizes = {PACKED_WEIGHTS: mapped, "vision.0.ptd": copied}
    bundle = replace(bundle, files={name: FileRecord(it * GIB, "") for name, it in sizes.items()})
    chosen = choose(bundle, 64, workers_on_host=4)
    assert chosen.context == context and "beside 4GB of weights" in chosen.reason
    assert choose(bundle, 16).context == 61_440


def test_only_a_pool_that_was_asked_for_is_all_open_to_the_prefix_cache(bundle, choose):
    assert choose(bundle).usual_blocks * 64 * POSITION == GIB
    assert choose(bundle, kv_cache_bytes=4 * GIB).usual_blocks is None


def test_a_short_context_is_served_whatever_the_memory(bundle, choose):
    chosen = choose(with_context(bundle, 4000), gib=1)
    assert str(chosen) == "the context is 4,000 positions: the model's own"


def test_a_pool_bounds_the_context_and_names_a_size_that_would_not(bundle, choose):
    chosen = choose(bundle, kv_cache_bytes=GIB // 2 + 1000)
    assert (chosen.context, chosen.blocks) == (4096, 64)

    advised = parse_size(re.search(r"--kv-cache-size (\S+)", chosen.reason)[1])
    assert choose(bundle, gib=1, kv_cache_bytes=advised).context == WHOLE
    with pytest.raises(ModelError, match="too small for any context"):
        choose(bundle, kv_cache_bytes=64 * POSITION - 1)


def test_a_context_that_was_asked_for_is_never_lowered(bundle, choose):
    chosen = choose(replace(bundle, **ASKED), gib=8)
    assert chosen.context == WHOLE
    assert re.search("set by --max-seq-length.*16GB of KV may not fit", chosen.reason)
    with pytest.raises(ModelError, match=f"smaller than one context of {WHOLE}"):
        choose(replace(bundle, **ASKED), kv_cache_bytes=15 * GIB)


def test_an_old_bundles_cap_is_not_called_the_models_own(bundle, choose):
    assert choose(with_context(bundle, 8192)).reason == "the model's own"
    assert "up to the 8,192" in choose(with_context(bundle, 8192, reader_version=0)).reason


@pytest.mark.parametrize("images", [1, 3, limits.MAX_IMAGES, 40])
def test_a_context_leaves_images_up_to_half_of_the_pool(bundle_of, choose, images):
    bundle = with_context(bundle_of("mllama", "eager"), WHOLE)
    cross = cross_blocks(bundle.config, images)
    chosen = choose(bundle, kv_cache_bytes=2 * cross * whole_layout(bundle).block_bytes)
    kept = cross_blocks(bundle.config, min(images, limits.MAX_IMAGES))
    assert chosen.context // 64 + kept == chosen.blocks == 2 * cross


def test_memory_lowers_a_context_to_what_the_least_pool_holds(bundle, choose):
    text = replace(bundle.config.text, layers=bundle.config.text.layers * 4)
    assert choose(replace(bundle, config=replace(bundle.config, text=text)), 4).context == 2048
