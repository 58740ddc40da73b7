"""`kvrelay export`: write a bundle."""

import logging
import warnings
from pathlib import Path
from typing import Annotated

import typer

from kvrelay.cli.export_flags import ExportFlags
from kvrelay.cli.option_groups import with_option_groups
from kvrelay.core.bundle import BackendName


@with_option_groups
def command(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hugging Face id, a folder or a Meta .pth.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The bundle's folder.")],
    flags: ExportFlags,
    backend: Annotated[
        BackendName, typer.Option(help="What will run it.")
    ] = BackendName.EXECUTORCH,
    keep_existing: Annotated[bool, typer.Option("--keep-existing", hidden=True)] = False,
) -> None:
    """Write a bundle: a folder with all that serving needs, which can be copied to other machines.

    \b
    Examples:
      kvrelay export HuggingFaceTB/SmolLM2-135M-Instruct --out smollm2
      kvrelay serve smollm2
      kvrelay export consolidated.00.pth --params params.json --out llama
    """
    options = flags.options(backend)
    options.check()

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
            console.print(f"Exporting {model} for the {backend} backend")
            bar.start()
        bar.update(task, description=f"{piece:16}", completed=done, total=total)

    try:
        bundle = export_bundle(model, out, options, keep_existing=keep_existing, progress=show)
    finally:
        if bar.live.is_started:
            bar.stop()
    size = sum(record.size for record in bundle.files.values()) / 1e6
    print(f"{bundle.path}: {size:.0f} MB, fingerprint {bundle.fingerprint.digest}")
