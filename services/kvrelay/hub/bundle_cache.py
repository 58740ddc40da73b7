"""The bundle cache: finds a model's bundle, and exports it on first use or when it is outdated.

A cached bundle's folder is named with a digest of the model and the export options. Exports write
to a hidden draft folder and rename it, so a bundle is there whole or not at all. Loads no torch.
"""

import hashlib
import json
import logging
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from multiprocessing import Pipe
from pathlib import Path

from filelock import FileLock

from kvrelay.core.bundle import (
    REWRITES,
    BackendName,
    Bundle,
    Kernels,
    is_bundle,
    refuse_stock_program,
)
from kvrelay.core.cache_folder import cache_folder
from kvrelay.core.encoder_config import Task
from kvrelay.core.errors import InvalidRequestError, ModelError
from kvrelay.core.files import read_json
from kvrelay.core.prompt_settings import VOCABULARY_FILES, PromptSettings
from kvrelay.core.sampling_defaults import with_model_card
from kvrelay.hub.adapters import is_ambiguous, local_base
from kvrelay.hub.bundles import download_bundle, find_on_hub
from kvrelay.hub.files import ADAPTER_CONFIG, CONFIG, MODULES, downloaded
from kvrelay.hub.options import Corpus, ExportOptions, Quantization
from kvrelay.models.adapters.targets import takes_adapters
from kvrelay.tokenizer.files import apply_metadata, mend_split
from kvrelay.tokenizer.tokenizer import Tokenizer, require_same_tokens

logger = logging.getLogger(__name__)

# Raise it whenever export would write other weights or programs for every model.
RECIPE_VERSION = 1
# Raise it whenever int4 calibration would give other weights.
INT4_VERSION = 1
# The version of the cache key. A new bundle format does not raise it, since old formats still open.
_NAMING_VERSION = 1

# What export may read from beside a checkpoint or a tokenizer.
_NEIGHBOURS = (
    *("params.json", "*config.json", "tokenizer.*"),
    *("special_tokens_*", "added_tokens.json", "chat_template.*"),
)

# Raise it, and add a rule below, when export is corrected for some models only. Raising
# RECIPE_VERSION would export every model again.
READER_VERSION = 4
# Version 1 gave these neither Tekken's pattern nor the further tokens that end an answer.
_UNREPAIRED = ("llama", "smolvlm", "llava", "mllama")


def resolve_bundle(
    model: str,
    backend: BackendName | None,
    options: ExportOptions | None = None,
    *,
    for_adapters: bool = False,
    only: str = "",
) -> Bundle:
    """Open `model` if it is a bundle, here or on the Hub. Else find one in the cache, or make it.

    `backend`, if given, takes the place of the one in `options`. With `for_adapters`, a cached
    bundle that lacks what they need is outdated too. With `only`, just that folder of a bundle on
    the Hub is downloaded.
    """
    refuse_stock_program(Path(model))
    options = options or ExportOptions()
    if is_bundle(Path(model)):
        _refuse_other_options(bundle := Bundle.open(Path(model)), backend, options)
        return bundle
    asked = replace(options, revision=None)
    options = replace(options, backend=backend or options.backend)
    options.check()
    options.check_applies_to(model)
    path, successor = (cached_bundle_path(model, options, each) for each in (None, READER_VERSION))
    if is_bundle(successor):
        return Bundle.open(successor)
    if not is_bundle(path):
        if found := find_on_hub(model, options.revision):
            _refuse_other_options(Bundle.read(found.folder), backend, asked)
            return download_bundle(found, only)
        _export_in_another_process(model, path, options)
    reason = why_outdated(bundle := Bundle.open(path))
    if not reason and for_adapters and _is_too_old_for_adapters(bundle):
        reason = "lacks what adapters need"
    if not reason:
        return bundle
    logger.warning(
        "Exporting %s again: its cached bundle %s. That one stays at %s, for the KV files that "
        "were saved with it",
        *(model, reason, path),
    )
    try:
        _export_in_another_process(model, successor, options)
    except ModelError as error:
        raise ModelError(
            f"{error}. The cached bundle of {model} {reason}; to use it all the same, give "
            f"{shlex.quote(str(path))} as the model"
        ) from error
    return Bundle.open(successor)


def resolve_draft_model(model: str | None, target: Bundle, speculate: bool) -> Path | None:
    """The folder of the bundle that drafts for `target`, if one is named and would be used."""
    if not model:
        return None
    if not speculate:
        logger.warning("The draft model is not loaded, since speculation is off")
        return None
    try:
        target.config.task.require(Task.GENERATE)
        draft = resolve_bundle(model, target.backend)
        draft.config.task.require(Task.GENERATE)
    except (ModelError, InvalidRequestError) as error:
        raise ModelError(f"the draft model cannot be used: {error}") from error
    require_same_tokens(target, draft)
    if not target.is_batch_invariant:
        logger.warning("The draft model is not loaded: only the executorch backend speculates")
        return None
    return draft.path.resolve()


def _refuse_other_options(
    bundle: Bundle, backend: BackendName | None, options: ExportOptions
) -> None:
    """Refuse the options that a bundle which was given as the model does not match."""
    path, source = (bundle.name, "MODEL") if bundle.origin else (bundle.path, bundle.model)
    replace(options, backend=backend or options.backend).check_kernels()
    quantization = bundle.fingerprint.quantization.partition("-")[0]
    flags = replace(options, quantization=None, kernels=None).flags()
    if options.quantization not in (None, quantization):
        flags.append(f"--quantization={options.quantization}")
    kernels = bundle.kernels if bundle.backend == BackendName.EXECUTORCH else None
    if options.kernels not in (None, kernels):
        flags.append(f"--kernels={options.kernels}")
    if flags:
        names = ", ".join(flag.partition("=")[0] for flag in flags)
        # The command keeps the bundle's own int4 or xnnpack, unless the options rule that out.
        if quantization == Quantization.INT4 and options.kernels != Kernels.XNNPACK:
            flags += ["--quantization=int4"] if options.quantization in (None, quantization) else []
        elif bundle.kernels == Kernels.XNNPACK and not options.is_int4:
            flags += ["--kernels=xnnpack"] if options.kernels != Kernels.NATIVE else []
        raise ModelError(
            f"{path} is a bundle already, so {names} cannot apply; write another with: "
            f"kvrelay export {shlex.join([source, '--out', 'DIR', *flags])}"
        )
    if backend not in (None, bundle.backend):
        raise ModelError(
            f"the bundle {path} is for the {bundle.backend} backend; for {backend}, "
            f"write another with: kvrelay export {shlex.quote(source)} --out DIR "
            f"--backend {backend}"
        )


def _export_in_another_process(model: str, path: Path, options: ExportOptions) -> None:
    """Export in a child process, so that a server does not keep the exporter's 1 GB of memory."""
    _require_writable(model, path.parent)
    # -P: a folder named kvrelay in the working directory must not shadow the package.
    command = [sys.executable, "-P", "-m", "kvrelay.cli", "export", "--out", str(path)]
    command += [f"--backend={options.backend}", *options.flags()]
    command += ["--keep-existing", "--cause-to-stdout", "--supervised", "--", model]
    # The child ends when this pipe closes, which happens however this process dies.
    theirs, ours = Pipe(duplex=False)
    with theirs, ours:
        child = subprocess.run(command, stdin=theirs.fileno(), stdout=subprocess.PIPE, check=False)
    if child.returncode:
        cause = child.stdout.decode(errors="replace").strip()
        raise ModelError(cause or f"the export of {model} failed (exit status {child.returncode})")


def _require_writable(model: str, folder: Path) -> None:
    if error := why_unwritable(folder):
        raise ModelError(
            f"{model} needs exporting, and the cache {folder} cannot be written to ({error}); "
            "set KVRELAY_CACHE to another folder, or give a bundle from: kvrelay export MODEL "
            "--out DIR"
        )


def why_unwritable(folder: Path) -> str | None:
    """Create the folder, and say why files cannot be written in it. None if they can."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return error.strerror
    return None


def cached_bundle_path(
    model: str, options: ExportOptions, reader_version: int | None = None
) -> Path:
    """The folder for this model's bundle with these options, whether or not it exists yet.

    Changing a local file changes the path. A Hub id does not follow later commits. With a
    `reader_version`, this is the folder of the bundle that replaces an outdated one.
    """
    source = Path(model)
    identity = (
        _NAMING_VERSION,
        RECIPE_VERSION,
        (BackendName(options.backend), options.max_seq_length),
        _stamp(source) or model,
        *replace(options, max_seq_length=None, calibration=None).flags(),
        *(_stamp(Path(path)) for path in (options.params, options.tokenizer) if path),
        *_stamp_of_base(source, options.base),
        *((INT4_VERSION, Corpus.read(options.calibration).digest) if options.is_int4 else ()),
        *([reader_version] if reader_version else ()),
    )
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
    return cache_folder() / "bundles" / f"{short_name(model)}-{options.backend}-{digest}"


def short_name(model: str) -> str:
    """What the names of the model's bundles start with."""
    return re.sub(r"[^\w.-]+", "-", Path(model).resolve().name)[:60]


def _stamp_of_base(source: Path, chosen: str | None) -> list[tuple[str, int, int]]:
    """Empty unless `source` is an adapter of a local model."""
    has_base = chosen or (source / ADAPTER_CONFIG).is_file()
    return _stamp(base) if has_base and (base := local_base(source, chosen)) else []


def _stamp(source: Path) -> list[tuple[str, int, int]]:
    return [
        (str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns)
        for file in sorted(_files_of(source))
        if file.is_file()
    ]


def _files_of(source: Path) -> Iterable[Path]:
    if (source / MODULES).is_file():  # whose modules have folders such as 1_Pooling
        return [*source.iterdir(), *source.glob("[0-9]*/*")]
    if not source.is_file():
        return source.iterdir() if source.is_dir() else ()
    return {source, *(file for pattern in _NEIGHBOURS for file in source.parent.glob(pattern))}


def why_outdated(bundle: Bundle) -> str | None:
    """Why a new export would answer differently, as the end of "the bundle ...". Else None."""
    if bundle.reader_version >= READER_VERSION:
        return None
    if not bundle.reader_version:
        return "has none of the model's sampling defaults, and may have a wrong tokenizer"
    is_native = bundle.backend is BackendName.EXECUTORCH and bundle.kernels is Kernels.NATIVE
    if bundle.config.vision and is_native:
        return "has a vision tower that rounds differently on each type of CPU"
    if bundle.reader_version > 2:
        return None
    source = _source_folder(bundle)
    if source and (source / MODULES).is_file():
        return "generates text, though the model embeds or reranks"
    if bundle.reader_version > 1:
        return None
    if bundle.config.text.long_ropes:
        return "takes LongRoPE's long factors for short prompts too"
    if with_model_card(bundle.generation_config, bundle.config.family) != bundle.generation_config:
        return "lacks the sampling values of its model card"
    if source and is_ambiguous(source, [path.name for path in source.iterdir()]):
        return "left out the adapter that lies beside the model's weights"
    return _why_prompts_differ(bundle, source)


def _is_too_old_for_adapters(bundle: Bundle) -> bool:
    could_take = takes_adapters(bundle.backend, bundle.kernels) and not bundle.config.encoder
    return could_take and REWRITES not in bundle.files


def _why_prompts_differ(bundle: Bundle, source: Path | None) -> str | None:
    # Imported late: they load Pillow, which --help should not wait for.
    from kvrelay.prompt.assets import with_needed_bos
    from kvrelay.prompt.chat.template import turn_ends

    folder, prompt = bundle.prompt_folder, PromptSettings.read(bundle.prompt_folder)
    settings = with_needed_bos(prompt.tokenizer, bundle.config.family)
    if bundle.config.family in _UNREPAIRED:
        vocabulary = folder / VOCABULARY_FILES[settings.format]
        if settings.format == "tokenizers" and mend_split(read_json(vocabulary)):
            return "splits words by another tokenizer's pattern"
        config = read_json(source / CONFIG) if source else {}
        ends = turn_ends(Tokenizer.load(folder), config, prompt.chat)
        settings = replace(settings, eos_ids=tuple(dict.fromkeys((*settings.eos_ids, *ends))))
    settings = apply_metadata(settings, json.loads(_flag(bundle, "metadata") or "{}"))
    return None if settings == prompt.tokenizer else "lacks a BOS, or a token that ends an answer"


def _source_folder(bundle: Bundle) -> Path | None:
    """Where the model's config.json is, if it is on this machine. Nothing is downloaded."""
    local = Path(bundle.local_path or bundle.model)
    if (local / CONFIG).is_file():
        return local
    config = downloaded(bundle.model, _flag(bundle, "revision"), CONFIG)
    return config.parent if config else None


def _flag(bundle: Bundle, name: str) -> str | None:
    flags = (flag.partition("=") for flag in bundle.export_flags)
    return next((value for key, _, value in flags if key == f"--{name}"), None)


def lock_for(out: Path) -> FileLock:
    """The lock that makes exports to the same folder run one at a time."""
    out.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(beside(out, "lock"))


def beside(out: Path, role: str) -> Path:
    """The hidden sibling `.NAME.ROLE` of `out`. The roles are lock, draft and old."""
    return out.with_name(f".{out.name}.{role}")
