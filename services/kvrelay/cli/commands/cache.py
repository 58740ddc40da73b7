"""`kvrelay cache`: see and delete exported bundles and lowered programs."""

import json
import shlex
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvrelay.cli.terminal import table_lines
from kvrelay.core.errors import BundleError

if TYPE_CHECKING:
    from kvrelay.hub.cache_entries import Entry

app = typer.Typer(no_args_is_help=True)

_HEADINGS = ("NAME", "MODEL", "BACKEND", "SIZE", "STATE", "OPTIONS")


@app.callback()
def _root() -> None:
    """See and delete the bundles that export has cached.

    \b
    Examples:
      kvrelay cache list
      kvrelay cache remove HuggingFaceTB/SmolLM2-135M-Instruct
    """


@app.command("list")
def list_command(
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object, with sizes in bytes.")
    ] = False,
) -> None:
    """Show each cached bundle and the lowered programs, with their sizes.

    \b
    Examples:
      kvrelay cache list
      kvrelay cache list --json
    """
    from kvrelay.core.cache_folder import cache_folder
    from kvrelay.hub import cache_entries

    bundles, programs = cache_entries.bundles(), cache_entries.programs()
    total = _total([*bundles, *programs])
    if as_json:
        listing = {
            "folder": str(cache_folder()),
            "bundles": list(map(_fields, bundles)),
            "programs": {"count": len(programs), "size": _total(programs)},
            "size": total,
        }
        print(json.dumps(listing))
    else:
        rows = list(map(_cells, bundles))
        if programs:
            count = f"({len(programs)} lowered, for any model)"
            rows.append((cache_entries.PROGRAMS, count, "-", _size(_total(programs)), "-", "-"))
        table = table_lines([_HEADINGS, *rows]) if rows else []
        print("\n".join([*table, f"Total: {_size(total)} in {cache_folder()}"]))
    _mention_links()


@app.command("remove")
def remove_command(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="NAME",
            help="A model, for all its bundles, or a name that `cache list` shows.",
            show_default=False,
        ),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Every bundle, draft and lowered program.")
    ] = False,
) -> None:
    """Delete bundles from the cache. Stop the services that use them first.

    Files that an export is using are kept, and so are the downloads in Hugging Face's own cache.

    \b
    Examples:
      kvrelay cache remove HuggingFaceTB/SmolLM2-135M-Instruct
      kvrelay cache remove programs
      kvrelay cache remove --all
    """
    from kvrelay.hub.cache_entries import PROGRAMS, bundles, entries_named, programs, remove

    if everything == bool(names):
        raise typer.BadParameter("give either names or --all; `kvrelay cache list` shows the names")
    _mention_links()
    chosen = entries_named(names) if names else [*bundles(), *programs()]
    removed: list[Entry] = []
    try:
        removed.extend(entry for entry in chosen if remove(entry))
    finally:
        for name, size in _sizes_by_name(removed, PROGRAMS).items():
            print(f"Removed {name} ({_size(size)})")
        print(f"Freed {_size(_total(removed))}")
    if kept := _sizes_by_name((entry for entry in chosen if entry not in removed), PROGRAMS):
        raise BundleError(f"an export is using {', '.join(kept)}; try again when it has finished")


def _sizes_by_name(entries: "Iterable[Entry]", programs: str) -> dict[str, int]:
    """Sizes by the names that `list` shows, which has one row for all lowered programs."""
    sizes: dict[str, int] = {}
    for entry in entries:
        name = programs if entry.path.parent.name == programs else entry.name
        sizes[name] = sizes.get(name, 0) + entry.size
    return sizes


def _mention_links() -> None:
    from kvrelay.hub.cache_entries import links_out

    for link in links_out():
        print(f"{link} is a link out of the cache, and is not followed.", file=sys.stderr)


def _fields(entry: "Entry") -> dict[str, Any]:
    names = ("name", "model", "backend", "options", "size", "state")
    return {name: getattr(entry, name) for name in names} | {"path": str(entry.path)}


def _cells(entry: "Entry") -> tuple[str, ...]:
    options = shlex.join(entry.options)
    cells = entry.name, entry.model, entry.backend, _size(entry.size), entry.state, options
    return tuple(_printable(cell or "-") for cell in cells)


def _printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)


def _total(entries: "Iterable[Entry]") -> int:
    return sum(entry.size for entry in entries)


def _size(size: int) -> str:
    from rich.filesize import decimal

    return decimal(size)
