"""How an embedder or a reranker lays out its sequences: a bundle's prompt/layouts.json.

The field names here are the keys of that file, so they are a stored format.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from string import Formatter

from kvrelay.core.errors import BundleError, one_line
from kvrelay.core.files import write_file
from kvrelay.core.prompt_settings import VOCABULARY_FILES

TOKENIZER_FILE = VOCABULARY_FILES["tokenizers"]
_FILE = "layouts.json"


@dataclass(frozen=True)
class Run:
    """Either fixed `ids`, or a format string with `{query}` or `{text}`, tokenized as a whole."""

    ids: tuple[int, ...] = ()
    text: str = ""
    type: int = 0  # the token type of all its tokens

    def __post_init__(self) -> None:
        """Any other field could reach into Python's objects, or pad a text to gigabytes."""
        for _, *field in Formatter().parse(self.text):
            if field not in ([None, None, None], ["query", "", None], ["text", "", None]):
                raise ValueError("a layout can have no field but {query} and {text}")


@dataclass(frozen=True)
class Layout:
    """One or two of the runs are text. Pooling leaves out the first `unpooled` tokens."""

    runs: tuple[Run, ...]
    unpooled: int = 0
    strips: bool = False  # whether a text loses the white space at its ends

    def written(self, run: Run, query: str, text: str = "") -> str:
        if self.strips:
            query, text = query.strip(), text.strip()
        return run.text.format(query=query, text=text)

    @property
    def fixed_tokens(self) -> int:
        return sum(len(run.ids) for run in self.runs)


@dataclass(frozen=True)
class Layouts:
    """By the name of a prompt, and "" for the default. Truncation cuts a text's end as a rule."""

    by_prompt: dict[str, Layout]
    cuts_start: bool = False

    @classmethod
    def read(cls, folder: Path) -> "Layouts":
        from pydantic import TypeAdapter  # late, so that --help does not wait for it

        try:
            return TypeAdapter(cls).validate_json((folder / _FILE).read_bytes())
        except (OSError, ValueError) as error:
            raise BundleError(f"{folder / _FILE} cannot be read: {one_line(error)}") from error

    def write(self, folder: Path) -> None:
        write_file(folder / _FILE, json.dumps(asdict(self), indent=1, sort_keys=True).encode())
