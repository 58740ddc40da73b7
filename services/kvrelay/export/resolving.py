"""From a model's name to its bundle, exporting it on first use. Loads no torch."""

import logging
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from kvrelay.core.bundle import BackendName, Bundle, is_bundle, refuse_stock_program
from kvrelay.core.errors import ModelError
from kvrelay.export.bundle_cache import cached_bundle_path
from kvrelay.export.misread import may_be_misread
from kvrelay.export.options import ExportOptions
from kvrelay.prompt.tokenizer.matching import require_same_tokens

logger = logging.getLogger(__name__)


def resolve_bundle(
    model: str, backend: BackendName | None, options: ExportOptions | None = None
) -> Bundle:
    """Open `model` if it is a bundle. Otherwise find its bundle in the cache, or make it.

    `backend`, if given, takes the place of the one in `options`.
    """
    refuse_stock_program(Path(model))
    options = options or ExportOptions()
    if is_bundle(Path(model)):
        return _open_as_given(Path(model), backend, options)
    options = replace(options, backend=backend or options.backend)
    options.check()
    options.check_applies_to(model)
    path = cached_bundle_path(model, options)
    if not is_bundle(path):
        _export_in_another_process(model, path, options)
    if may_be_misread(bundle := Bundle.open(path)):
        # Not replaced unasked: a running cluster and saved KV files depend on its fingerprint.
        logger.warning(
            "The cached bundle of %s is from a release that may have misread its tokenizer or its "
            "vision tower. To have it exported again, with another fingerprint, move its folder "
            "away, or run: kvrelay cache remove %s",
            model,
            shlex.quote(str(path)),
        )
    return bundle


def resolve_draft_model(model: str | None, target: Bundle, speculate: bool) -> Path | None:
    """The folder of the bundle that drafts for `target`, if one is named and would be used."""
    if not model:
        return None
    if not speculate:
        logger.warning("The draft model is not loaded, since speculation is off")
        return None
    try:
        draft = resolve_bundle(model, target.backend)
    except ModelError as error:
        raise ModelError(f"the draft model cannot be used: {error}") from error
    require_same_tokens(target, draft)
    if not target.is_batch_invariant:
        logger.warning("The draft model is not loaded: only the executorch backend speculates")
        return None
    return draft.path.resolve()


def _open_as_given(path: Path, backend: BackendName | None, options: ExportOptions) -> Bundle:
    bundle = Bundle.open(path)
    flags = replace(options, quantization=None).flags()
    if options.quantization not in (None, _quantization_of(bundle)):
        flags.append(f"--quantization={options.quantization}")
    if flags:
        names = ", ".join(flag.partition("=")[0] for flag in flags)
        if bundle.packed_files and options.quantization in (None, _quantization_of(bundle)):
            flags.append(f"--quantization={_quantization_of(bundle)}")
        raise ModelError(
            f"{path} is a bundle already, so {names} cannot apply; write another with: "
            f"kvrelay export {shlex.join([bundle.model, '--out', 'DIR', *flags])}"
        )
    if backend not in (None, bundle.backend):
        raise ModelError(
            f"the bundle {path} is for the {bundle.backend} backend; for {backend}, "
            f"write another with: kvrelay export {bundle.model} --out DIR --backend {backend}"
        )
    return bundle


def _quantization_of(bundle: Bundle) -> str:
    return bundle.fingerprint.quantization.partition("-")[0]


def _export_in_another_process(model: str, path: Path, options: ExportOptions) -> None:
    """The export stack takes a gigabyte, which a server should not carry afterwards."""
    command = [sys.executable, "-m", "kvrelay.cli", "export", "--out", str(path), "--keep-existing"]
    command += [f"--backend={options.backend}", *options.flags()]
    command += ["--cause-to-stdout", "--", model]
    child = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=False)
    if child.returncode:
        cause = child.stdout.decode(errors="replace").strip()
        raise ModelError(cause or f"the export of {model} failed (exit status {child.returncode})")
