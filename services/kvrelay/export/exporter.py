"""Writes a bundle."""

import json
import shutil
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvrelay.core.bundle import (
    PACKED_WEIGHTS,
    PROMPT_FOLDER,
    REWRITES,
    TABLES,
    Bundle,
    FileRecord,
    is_bundle,
)
from kvrelay.core.config import ModelConfig
from kvrelay.core.config_limits import check_config
from kvrelay.core.errors import ModelError
from kvrelay.core.fingerprint import Fingerprint, digest_of
from kvrelay.core.stored_config import write_config
from kvrelay.export.estimate import Countdown, Estimate, about, estimate_of, require_room
from kvrelay.export.journal import Journal, inputs_of
from kvrelay.export.quantization import Int8Scheme, Scheme
from kvrelay.export.source import Source, open_source
from kvrelay.export.tensor_files import Table, write_tables, write_tensors
from kvrelay.export.threads import repeatable_threads
from kvrelay.export.writers import PieceWriter, scheme_for, writer_for
from kvrelay.hub.bundle_cache import READER_VERSION, RECIPE_VERSION, lock_for
from kvrelay.hub.drafts import Draft, require_replaceable, staged
from kvrelay.hub.files import Location
from kvrelay.hub.options import ExportOptions, ExportWarning, Quantization
from kvrelay.models.adapters.rewrites import stored_rewrites
from kvrelay.models.adapters.targets import takes_adapters
from kvrelay.models.adapters.tracing import NumberedCheckpoint
from kvrelay.models.channel_maps import Rewrite
from kvrelay.models.family import Family
from kvrelay.models.pieces import Parts, Piece

# Told the step in hand, how many are done, how many there are, and the seconds that are left. The
# steps are each piece, and then the tables.
Progress = Callable[[str, int, int, float], None]


def export_bundle(
    model: str,
    out: Path,
    options: ExportOptions | None = None,
    *,
    scheme: Scheme | None = None,
    keep_existing: bool = False,
    announce: Callable[[Estimate], None] = lambda estimate: None,
    progress: Progress = lambda piece, done, total, seconds_left: None,
) -> Bundle:
    """Export a Hugging Face id or a local model to `out`, replacing any bundle there.

    `scheme` defaults to the one that the options stand for, which under int4 takes what is not
    calibrated. With `keep_existing`, a bundle that another process finished meanwhile is used.
    `announce` is called once, before any weights are downloaded.
    """
    draft, options = Draft(out.resolve()), options or ExportOptions()
    options.check()
    with lock_for(draft.out):
        if not (keep_existing and is_bundle(draft.out)):
            require_replaceable(draft.out)
            source, estimate = _open_with_estimate(model, options, draft, announce)
            with staged(draft, model, options):
                scheme = scheme or scheme_for(options)
                _write(model, source, options, scheme, draft, estimate, progress)
    return Bundle.open(draft.out)


def _open_with_estimate(
    model: str, options: ExportOptions, draft: Draft, announce: Callable[[Estimate], None]
) -> tuple[Source, Estimate]:
    """Announce before a download, and otherwise only once the model has not been refused."""
    estimates = []

    def foresee(family: Family, config: ModelConfig, weights: Location | None) -> None:
        try:
            check_config(config)  # or the bundle would be refused only once it is written
        except ValueError as error:
            raise ModelError(f"{model} cannot be exported: {error}") from error
        tower = family.vision.piece_count(config.vision) if family.vision and config.vision else 0
        estimates.append(estimate := estimate_of(config, tower, weights, options))
        require_room(estimate, draft)
        if estimate.download_bytes:
            announce(estimate)

    source, (estimate,) = open_source(model, options, foresee), estimates
    if not estimate.download_bytes:
        announce(estimate)
    return source, estimate


def _write(
    model: str,
    source: Source,
    options: ExportOptions,
    scheme: Scheme,
    draft: Draft,
    estimate: Estimate,
    progress: Progress,
) -> None:
    folder, writer = draft.bundle, writer_for(options, scheme)
    shutil.rmtree(prompt := folder / PROMPT_FOLDER, ignore_errors=True)
    prompt.mkdir()
    source.write_prompt_assets(prompt)
    fingerprint = _fingerprint(source, options, scheme, prompt)
    journal = Journal(draft.journal, folder, inputs_of(fingerprint, options))
    report = _reporter(journal, source.family.piece_count(source.config) + 1, estimate, progress)
    tables: dict[str, Table] = {}
    with ExitStack() as stack:
        if options.is_int4:
            from kvrelay.export.int4.writer import int4_writer

            text, finished = source.config.text, _entries(journal)
            writer = stack.enter_context(
                int4_writer(text, options, folder, tables, finished, writer)
            )
        parts, calibration = source.parts(journal.finished), None
        if source.config.text.layer_norm:
            from kvrelay.export.encoders.calibration import Calibration  # which loads kernels

            rounds, map_ = isinstance(scheme, Int8Scheme), stack.enter_context(repeatable_threads())
            calibration = Calibration(source.config, prompt, rounds, map_)
            parts = calibration.applied_to(source.parts())  # it must measure every piece
        _write_pieces(parts, writer, tables, journal, folder, report)
    if TABLES not in journal.finished:
        write_tables(
            tables, scheme.table_dtype, folder / TABLES, lambda share: report(f"tables {share:.0%}")
        )
        journal.finish(TABLES)
    report("done")
    if takes_adapters(options.backend, options.kernels) and not source.config.encoder:
        _write_rewrites(source, journal, folder)
    if calibration:
        weights = digest_of([fingerprint.weights, calibration.digest])
        fingerprint = replace(fingerprint, weights=weights)
    bundle = Bundle(
        *(folder, model, source.config, fingerprint),
        pieces=_entries(journal),
        files=_records(folder, journal.records),
        export_flags=options.flags(),
        reader_version=READER_VERSION,
        generation_config=source.generation_config,
        local_path=_local_path(model),
    )
    (_with_calibrated_weights(bundle) if options.is_int4 else bundle).write_manifest()


def _reporter(
    journal: Journal, steps: int, estimate: Estimate, progress: Progress
) -> Callable[[str], None]:
    """The function that is told the step in hand."""
    finished, countdown = journal.finished, Countdown(estimate, journal.finished)
    if finished:
        left = about(countdown.seconds_left(finished))
        message = f"Resuming an interrupted export: {len(finished)} of {steps} parts are finished"
        warnings.warn(f"{message}, and the rest will take {left}", ExportWarning, stacklevel=1)
    return lambda step: progress(step, len(finished), steps, countdown.seconds_left(finished))


def _fingerprint(
    source: Source, options: ExportOptions, scheme: Scheme, prompt: Path
) -> Fingerprint:
    weights = [FileRecord.of(path).sha256 for path in source.weight_files]
    config = json.dumps(write_config(source.config), sort_keys=True)
    return Fingerprint(
        weights=digest_of([config, *weights, *source.checkpoint.read_options]),
        quantization=f"{scheme.name}:v{RECIPE_VERSION}",
        backend=str(options.backend),
        tokenizer=digest_of(record.sha256 for record in _records(prompt, {}).values()),
        kv_layout=source.config.text.cache.kv_layout,
    )


def _with_calibrated_weights(bundle: Bundle) -> Bundle:
    """Calibrated weights depend on a text and a CPU, so the fingerprint covers them as stored."""
    stored = bundle.files[PACKED_WEIGHTS].sha256
    name = f"{Quantization.INT4}-{digest_of([bundle.fingerprint.quantization, stored])}"
    return replace(bundle, fingerprint=replace(bundle.fingerprint, quantization=name))


def _records(folder: Path, known: Mapping[str, FileRecord]) -> dict[str, FileRecord]:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    files = {path.relative_to(folder).as_posix(): path for path in paths}
    return {name: known.get(name) or FileRecord.of(path) for name, path in files.items()}


def _write_pieces(
    parts: Parts,
    writer: PieceWriter,
    tables: dict[str, Table],
    journal: Journal,
    folder: Path,
    report: Callable[[str], None],
) -> None:
    """The other parts are gathered in `tables`, where a writer may read them."""
    for name, part in parts:
        if not isinstance(part, Piece):
            tables[name] = part
        elif name not in journal.finished:
            report(name)
            rewrites = {linear: each.to_json() for linear, each in part.rewrites.items()}
            journal.finish(name, {"entry": writer.write(name, part, folder), "rewrites": rewrites})
        del part  # before the next is read


def _entries(journal: Journal) -> dict[str, dict[str, Any]]:
    """Each finished piece's entry for the manifest."""
    return {name: result["entry"] for name, result in journal.finished.items() if name != TABLES}


def _write_rewrites(source: Source, journal: Journal, folder: Path) -> None:
    rewrites = {
        name: {key: Rewrite.from_json(it) for key, it in journal.finished[name]["rewrites"].items()}
        for name in _entries(journal)
    }
    numbered = NumberedCheckpoint(source.checkpoint)
    traced = source.family.traced_parts(numbered, source.whole, source.config)
    tensors, metadata = stored_rewrites(numbered, traced, rewrites, bool(source.config.vision))
    write_tensors(tensors, folder / REWRITES, metadata)


def _local_path(model: str) -> str | None:
    path = Path(model)
    return str(path.resolve()) if path.exists() and not path.is_absolute() else None
