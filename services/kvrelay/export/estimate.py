"""Foresees an export's time and disk from the model's config, and refuses one that cannot fit."""

import math
import os
import shutil
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
from rich.filesize import decimal

from kvrelay.core.bundle import TABLES, BackendName, Kernels
from kvrelay.core.config import ModelConfig, TextConfig, has_own_input, head_names
from kvrelay.core.errors import ModelError
from kvrelay.core.files import read_json
from kvrelay.core.resources import usable_cores
from kvrelay.hub.drafts import Draft
from kvrelay.hub.files import MODULES, Location, weights_names
from kvrelay.hub.options import DType, ExportOptions


class _Cost(NamedTuple):
    """Of one weight. The times were measured on two cores of an AMD Zen 5."""

    bits: float
    nanoseconds: float


class _Costs(NamedTuple):
    dense: _Cost
    expert: _Cost
    head: _Cost
    tower: _Cost
    table: _Cost


_INT8_WEIGHT = _Cost(8.1, 9.5)
_INT8 = _Costs(_INT8_WEIGHT, _INT8_WEIGHT, _INT8_WEIGHT, _INT8_WEIGHT, table=_Cost(16, 6))
_INT4 = _INT8._replace(dense=_Cost(4.45, 210), expert=_Cost(4.35, 140), head=_Cost(4.5, 50))
_MXFP4_EXPERT = _Cost(4.3, 4)
_MXFP4_EXPERT_UNDER_INT4 = _Cost(4.3, 20)  # the calibration text runs through it
_CALIBRATED_ENCODER = _Cost(8.1, 500)
_FLOAT_NANOSECONDS = 8
_THREADED_SHARE = 0.5  # of the time on one core, which more cores divide among them
_START_SECONDS = 1.5  # for the tokenizer and the kernels
_TRACING_SECONDS = 12  # for the programs of a tower, of XNNPACK or of the exported backend
_CHECKSUM_NANOSECONDS = 1.2  # for each weight of the checkpoint


@dataclass(frozen=True)
class Estimate:
    """`steps` has the seconds of each step that the config names, which a tower's are not."""

    bundle_bytes: int
    download_bytes: int
    steps: dict[str, float]
    tower_pieces: int = 0
    tower_piece_seconds: float = 0.0
    start_seconds: float = 0.0

    @property
    def seconds(self) -> float:
        """Apart from any download."""
        tower = self.tower_pieces * self.tower_piece_seconds
        return self.start_seconds + sum(self.steps.values()) + tower

    def seconds_of(self, steps: Collection[str]) -> float:
        return sum(self.steps.get(name, self.tower_piece_seconds) for name in steps)


def estimate_of(
    config: ModelConfig, tower_pieces: int, weights: Location | None, options: ExportOptions
) -> Estimate:
    """`weights` is where they are or will be, if that is a Hugging Face folder."""
    text, fields = config.text, read_json(weights.config()) if weights else {}
    download = weights.bytes_to_download(weights_names(fields)) if weights else 0
    has_head = not (text.layer_norm or (weights and (weights.folder / MODULES).is_file()))
    is_mxfp4 = "mxfp4" in str(fields.get("quantization_config")).lower()
    costs = _costs(options, text.layer_norm, is_mxfp4)
    parts = list(_weights(text, costs, has_head))
    # A tower's layer has about 12 square matrices, and its few other pieces are of like size.
    tower_weights = 12 * config.vision.hidden_size**2 if config.vision else 0
    bits = sum(count * cost.bits for _, count, cost in parts)
    bits += tower_pieces * tower_weights * costs.tower.bits
    pace = 1e-9 * _time_on(usable_cores()) / _time_on(2)
    steps: dict[str, float] = {}
    for name, count, cost in parts:
        steps[name] = steps.get(name, 0) + count * cost.nanoseconds * pace
    tower_seconds = tower_weights * costs.tower.nanoseconds * pace
    start = _START_SECONDS + 1e-9 * _CHECKSUM_NANOSECONDS * sum(count for _, count, _ in parts)
    start += _TRACING_SECONDS * _has_programs(config, options)
    return Estimate(math.ceil(bits / 8), download, steps, tower_pieces, tower_seconds, start)


def _has_programs(config: ModelConfig, options: ExportOptions) -> bool:
    if options.backend == BackendName.EXECUTORCH:
        return bool(config.vision) or options.kernels == Kernels.XNNPACK
    return options.backend == BackendName.EXPORTED


def _time_on(cores: int) -> float:
    return 1 - _THREADED_SHARE + _THREADED_SHARE / cores


def _costs(options: ExportOptions, is_bert: bool, is_mxfp4: bool) -> _Costs:
    if options.backend != BackendName.EXECUTORCH:
        each = _Cost(32 if options.dtype in (None, DType.FLOAT32) else 16, _FLOAT_NANOSECONDS)
        return _Costs(each, each, each, each, each)
    costs = _INT4 if options.is_int4 else _INT8
    if is_mxfp4:
        return costs._replace(expert=_MXFP4_EXPERT_UNDER_INT4 if options.is_int4 else _MXFP4_EXPERT)
    return costs._replace(dense=_CALIBRATED_ENCODER) if is_bert else costs


def _weights(text: TextConfig, costs: _Costs, has_head: bool) -> Iterator[tuple[str, int, _Cost]]:
    """The steps' names, each with a number of its weights. A name can come more than once."""
    width = text.hidden_size
    for index, layer in enumerate(text.layers):
        opening = f"text.{index}.in" if has_own_input(text, index) else f"text.{index - 1}.out"
        yield opening, width * layer.row_width, costs.dense
        mlp = (2 if text.layer_norm else 3) * layer.mlp_size + 2 * text.layer_embedding_size
        yield f"text.{index}.out", width * (layer.result_width + mlp), costs.dense
    for index, experts in text.experts.items():
        yield f"text.{index}.out", width * 3 * experts.count * experts.size, costs.expert
    for name in head_names(text) if has_head else ():
        yield name, width * text.vocab_size // text.head_slices, costs.head
    layer_embeddings = len(text.layers) * text.layer_embedding_size
    yield TABLES, text.vocab_size * (width + layer_embeddings), costs.table


def require_room(estimate: Estimate, draft: Draft) -> None:
    """What the draft holds already is either used or deleted, so it counts as room."""
    kept = sum(path.stat().st_size for path in draft.folder.rglob("*") if path.is_file())
    own, downloads = map(_existing, (draft.folder, Path(huggingface_hub.constants.HF_HUB_CACHE)))
    needed, what = estimate.bundle_bytes - kept, "the rest of its bundle" if kept else "its bundle"
    elsewhere = "another place with --out or KVRELAY_CACHE"
    if estimate.download_bytes and own.stat().st_dev == downloads.stat().st_dev:
        needed, what = needed + estimate.download_bytes, f"its download and {what}"
        elsewhere += ", or one for downloads with HF_HOME"
    elif estimate.download_bytes:
        _require(estimate.download_bytes, downloads, "its download", "another place with HF_HOME")
    _require(needed, own, what, elsewhere)


def _existing(path: Path) -> Path:
    # `Path.exists` would raise inside a folder that this user cannot enter.
    return next(filter(os.path.exists, (path, *path.absolute().parents)))


def _require(needed: int, place: Path, what: str, elsewhere: str) -> None:
    if (free := shutil.disk_usage(place).free) < needed:
        raise ModelError(
            f"the export needs about {decimal(needed)} for {what}, and the disk of {place} has "
            f"{decimal(free)} free; make room there, or choose {elsewhere}"
        )


def about(seconds: float) -> str:
    if seconds < 100:
        return f"about {5 * max(round(seconds / 5), 1)} s"
    minutes = seconds / 60
    return f"about {minutes:.0f} minutes" if minutes < 100 else f"about {minutes / 60:.1f} hours"


_TRUSTED_SECONDS = 5.0  # the estimate weighs as much as having timed this much of the work


class Countdown:
    """Corrects an estimate by how long the steps have really taken, since this was made."""

    def __init__(self, estimate: Estimate, finished_before: Collection[str]) -> None:
        self._estimate, self._began = estimate, time.monotonic()
        self._resumed_at = estimate.seconds_of(finished_before)

    def seconds_left(self, finished: Collection[str]) -> float:
        done, taken = self._estimate.seconds_of(finished), time.monotonic() - self._began
        pace = (taken + _TRUSTED_SECONDS) / (done - self._resumed_at + _TRUSTED_SECONDS)
        return max(self._estimate.seconds - self._estimate.start_seconds - done, 0) * pace
