"""`kvrelay export`: write a bundle."""

import logging
import warnings
from pathlib import Path
from typing import Annotated

import typer

from kvrelay.cli.options.export import ExportFlags
from kvrelay.cli.options.groups import with_option_groups
from kvrelay.cli.options.server import Backend
from kvrelay.core.bundle import Bundle, is_bundle, refuse_stock_program
from kvrelay.core.errors import KvrelayError, ModelError
from kvrelay.export.options import ExportOptions


@with_option_groups
def command(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hugging Face id, a folder or a Meta .pth.")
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
) -> None:
    """Write a bundle: a folder with all that serving needs, which can be copied to other machines.

    Without --out it goes to the cache, where the other commands find it under MODEL's name.

    \b
    Examples:
      kvrelay export HuggingFaceTB/SmolLM2-135M-Instruct --out smollm2
      kvrelay serve smollm2
      kvrelay export consolidated.00.pth --params params.json --out llama
    """
    from kvrelay.export.resolving import resolve_bundle

    refuse_stock_program(Path(model))
    options = flags.options(backend)
    options.check()
    if out is None:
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


def _export(model: str, out: Path, options: ExportOptions, keep_existing: bool) -> Bundle:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

    # The export stack warns at length of things that only its own authors can change.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    from kvrelay.export.exporter import export_bundle

    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console, redirect_stderr=False)
    task = bar.add_task("", total=None)

    def show(piece: str, done: int, total: int) -> None:
        if done == 0:
            console.print(f"Exporting {model} for the {options.backend} backend")
            bar.start()
        bar.update(task, description=f"{piece:16}", completed=done, total=total)

    try:
        return export_bundle(model, out, options, keep_existing=keep_existing, progress=show)
    finally:
        if bar.live.is_started:
            bar.stop()
