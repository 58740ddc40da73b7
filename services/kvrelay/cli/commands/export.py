"""`kvrelay export`: write a bundle."""

import logging
import os
import signal
import sys
import threading
import warnings
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from kvrelay.cli.options.export import ExportFlags
from kvrelay.cli.options.flags import with_option_groups
from kvrelay.cli.options.server import Backend
from kvrelay.cli.start_up import compile_ahead
from kvrelay.core.bundle import Bundle, is_bundle, refuse_stock_program
from kvrelay.core.errors import KvrelayError, ModelError
from kvrelay.hub.options import ExportOptions, ExportWarning

_CLEAN_UP_SECONDS = 2


@with_option_groups
def command(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A Hugging Face id or folder, of a model or a LoRA adapter, or a Meta .pth.",
        ),
    ],
    flags: ExportFlags,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The bundle's folder.", show_default="in the cache"),
    ] = None,
    backend: Backend = None,
    keep_existing: Annotated[bool, typer.Option("--keep-existing", hidden=True)] = False,
    # For a parent process, which shares standard error and raises the error as its own.
    cause_to_stdout: Annotated[bool, typer.Option("--cause-to-stdout", hidden=True)] = False,
    supervised: Annotated[bool, typer.Option("--supervised", hidden=True)] = False,
) -> None:
    """Write a bundle: a folder with all that serving needs, which can be copied to other machines.

    Without --out it goes to the cache, where the other commands find it under MODEL's name.
    If it is interrupted, the same command goes on from the last finished piece.

    \b
    Examples:
      kvrelay export HuggingFaceTB/SmolLM2-135M-Instruct --out smollm2
      kvrelay serve smollm2
      kvrelay export my-lora-adapter --out tuned
      kvrelay export consolidated.00.pth --params params.json --out llama
    """
    if supervised:
        _end_with_parent()
    refuse_stock_program(Path(model))
    options = flags.options(backend)
    options.check()
    if out is None:
        from kvrelay.hub.bundle_cache import resolve_bundle

        bundle = resolve_bundle(model, backend, options)
    elif is_bundle(Path(model)):
        raise ModelError(f"{model} is a bundle already; copy the folder, or export its source")
    else:
        try:
            bundle = _export(model, out, options, keep_existing)
        except (KvrelayError, OSError) as error:
            if not cause_to_stdout:
                raise
            print(error)
            raise typer.Exit(1) from error
    size = sum(record.size for record in bundle.files.values()) / 1e6
    print(f"{bundle.path}: {size:.0f} MB, fingerprint {bundle.fingerprint.digest}")


def _end_with_parent() -> None:
    """Standard input is a pipe that the parent holds open, for as long as it lives."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        signal.alarm(_CLEAN_UP_SECONDS)  # which kills it, if native code keeps the handler waiting
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # which deletes a draft with no progress
    threading.Thread(target=watch, daemon=True).start()


def _export(model: str, out: Path, options: ExportOptions, keep_existing: bool) -> Bundle:
    from kvrelay.hub.sources import find_model

    # The export stack warns at length of things that only its own authors can change.
    warnings.simplefilter("ignore")
    warnings.simplefilter("always", ExportWarning)
    warnings.showwarning = _show_warning
    logging.disable(logging.WARNING)
    # Without huge pages in torch, page faults take up to two fifths of the time.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if not (keep_existing and is_bundle(out)):
        find_model(model, options)  # to refuse what it can before the slow imports
        compile_ahead(options.backend, options.kernels)  # export runs each piece to check it
    from kvrelay.cli.terminal.export_progress import ExportDisplay
    from kvrelay.export.exporter import export_bundle

    with closing(ExportDisplay(f"Exporting {model} for the {options.backend} backend")) as display:
        return export_bundle(
            *(model, out, options),
            keep_existing=keep_existing,
            announce=display.announce,
            progress=display.show,
        )


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    if issubclass(category, ExportWarning):
        print(message, file=sys.stderr)
