"""Writes a bundle."""

import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from kvrelay.core.bundle import PROMPT_FOLDER, TABLES, Bundle, FileRecord, is_bundle
from kvrelay.core.fingerprint import Fingerprint
from kvrelay.core.stored_config import StoredConfig
from kvrelay.export.bundle_cache import RECIPE_VERSION
from kvrelay.export.options import ExportOptions
from kvrelay.export.source import Source, open_source
from kvrelay.export.staging import lock_for, staged
from kvrelay.export.writers import PieceWriter, writer_for
from kvrelay.models.pieces import Piece

# Told the piece in hand, how many are done, and how many there are.
Progress = Callable[[str, int, int], None]


def export_bundle(
    model: str,
    out: Path,
    options: ExportOptions | None = None,
    *,
    keep_existing: bool = False,
    progress: Progress = lambda piece, done, total: None,
) -> Bundle:
    """Export a Hugging Face id or a local model to `out`, replacing any bundle there.

    With `keep_existing`, a bundle that another process finished meanwhile is used as it is.
    """
    out = out.resolve()
    options = options or ExportOptions()
    options.check()
    with lock_for(out):
        if not (keep_existing and is_bundle(out)):
            source = open_source(model, options)
            with staged(out) as draft:
                _write(model, source, options, draft, progress)
    return Bundle.open(out)


def _write(
    model: str, source: Source, options: ExportOptions, folder: Path, progress: Progress
) -> None:
    (folder / PROMPT_FOLDER).mkdir()
    source.write_prompt_assets(folder / PROMPT_FOLDER)
    writer = writer_for(options)
    pieces = _write_parts(source, writer, folder, progress)
    files = {
        path.relative_to(folder).as_posix(): FileRecord.of(path)
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
    weights = [FileRecord.of(path).sha256 for path in source.checkpoint.files]
    config = json.dumps(StoredConfig.of(source.config).fields, sort_keys=True)
    fingerprint = Fingerprint(
        weights=_digest([config, *weights]),
        quantization=f"{writer.quantization}:v{RECIPE_VERSION}",
        backend=str(options.backend),
        tokenizer=_digest(r.sha256 for n, r in files.items() if n.startswith(f"{PROMPT_FOLDER}/")),
        kv_layout=source.config.text.kv_layout,
    )
    Bundle(
        folder, model, source.config, fingerprint, pieces, files, options.flags()
    ).write_manifest()


def _write_parts(
    source: Source, writer: PieceWriter, folder: Path, progress: Progress
) -> dict[str, dict[str, Any]]:
    pieces: dict[str, dict[str, Any]] = {}
    tables = {}
    expected = source.family.piece_count(source.config)
    for name, part in source.parts():
        if isinstance(part, Piece):
            progress(name, len(pieces), expected)
            pieces[name] = writer.write(name, part, folder)
        else:
            tables[name] = part.to(writer.table_dtype).contiguous()
        del part  # before the next is read
    save_file(tables, folder / TABLES)
    progress("done", len(pieces), len(pieces))
    return pieces


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]
