"""A bundle's prompt/settings.json: its tokenizer, chat template and image preprocessing.

The field names here are the keys of that file, so they are a stored format.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from kvrelay.core.config import VisionConfig
from kvrelay.core.config_limits import MAX_TILE_SIZE
from kvrelay.core.errors import BundleError, ModelError, one_line
from kvrelay.core.files import write_file
from kvrelay.core.stored_values import require, require_plain_numbers, require_within

SETTINGS_FILE = "settings.json"

VocabularyFormat = Literal["tokenizers", "tiktoken", "sentencepiece", "tekken"]
VOCABULARY_FILES: dict[VocabularyFormat, str] = {
    "tokenizers": "tokenizer.json",
    "tiktoken": "tokenizer.tiktoken",
    "sentencepiece": "tokenizer.model",
    "tekken": "tokenizer.tekken",
}
_MOST_MARKS = 1024  # BOS or EOS tokens around one prompt
_MOST_TILES_A_SIDE = 64
_IMAGE_RANGES = {
    "tile_size": (1, MAX_TILE_SIZE),
    "positions_per_tile": (0, 1 << 16),
    "max_tiles": (1, 64),
}


@dataclass(frozen=True)
class TokenizerSettings:
    """How to use the vocabulary file.

    `bos_count` and `eos_count` are the numbers of BOS and EOS tokens that a raw prompt gets.

    `space_prefix` says which runs of text get SentencePiece's leading space: none, only the one
    that opens the prompt, or also each that follows a special token. With `space_doubles`, a run
    that already begins with a space gets another.

    `words` are the added tokens that are not special. Each ends a run. A token in `strips_left` or
    `strips_right` swallows the white space on that side (`lstrip` and `rstrip` in tokenizer.json).
    """

    format: VocabularyFormat
    specials: dict[str, int]
    bos_id: int | None = None
    eos_ids: tuple[int, ...] = ()
    bos_count: int = 0
    eos_count: int = 0
    space_prefix: Literal["never", "first", "always"] = "never"
    space_doubles: bool = False
    words: dict[str, int] = field(default_factory=dict)
    strips_left: tuple[int, ...] = ()
    strips_right: tuple[int, ...] = ()


@dataclass(frozen=True)
class ChatSettings:
    """A Jinja chat template and its variables, such as `bos_token`.

    With `adds_bos`, a prompt gets a BOS token if the template wrote none.
    """

    template: str
    variables: dict[str, str] = field(default_factory=dict)
    adds_bos: bool = False


@dataclass(frozen=True)
class ImageSettings:
    """How images are resized, tiled and normalized.

    `family` is a key of `TILINGS`, named after the first model family to use that tiling. `edge` is
    the longest side before tiling (SmolVLM) or the shortest before cropping (LLaVA). `pixel_range`
    is the least and the greatest area of an image that keeps its aspect ratio (Qwen).
    """

    family: str
    token: str
    tile_size: int
    positions_per_tile: int
    resample: int
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    edge: int = 0
    splits: bool = True
    max_tiles: int = 1
    pixel_range: tuple[int, ...] = ()
    video_token: str = ""

    def require_fit(self, vision: VisionConfig) -> None:
        for name, theirs, ours in (
            ("tile size", self.tile_size, vision.tile_size),
            ("max_image_tiles", self.max_tiles, vision.options.get("max_tiles", self.max_tiles)),
        ):
            if theirs != ours:
                raise ModelError(
                    f"the image processor's {name} is {theirs}, but the model's is {ours}"
                )


@dataclass(frozen=True)
class PromptSettings:
    tokenizer: TokenizerSettings
    chat: ChatSettings | None = None
    images: ImageSettings | None = None

    @classmethod
    def read(cls, folder: Path) -> "PromptSettings":
        from pydantic import TypeAdapter  # late, so that --help does not wait for it

        path = folder / SETTINGS_FILE
        try:
            settings = TypeAdapter(cls).validate_json(path.read_bytes(), extra="forbid")
            settings._check_ranges()
        except (OSError, ValueError) as error:
            raise BundleError(
                f"{path} cannot be read ({one_line(error)}); "
                "write the bundle again with: kvrelay export"
            ) from error
        return settings

    @classmethod
    def from_json(cls, text: str | bytes) -> "PromptSettings":
        fields = json.loads(text, object_hook=_with_tuples)
        return cls(
            TokenizerSettings(**fields["tokenizer"]),
            fields["chat"] and ChatSettings(**fields["chat"]),
            fields["images"] and ImageSettings(**fields["images"]),
        )

    def _check_ranges(self) -> None:
        """A bundle's author could have written any value. Raises ValueError."""
        require_plain_numbers("a setting", self)
        for name in "bos_count", "eos_count":
            require_within(name, getattr(self.tokenizer, name), 0, _MOST_MARKS)
        if images := self.images:
            for name, (least, most) in _IMAGE_RANGES.items():
                require_within(name, getattr(images, name), least, most)
            require_within("edge", images.edge, 0, _MOST_TILES_A_SIDE * images.tile_size)
            ids = self.tokenizer.specials
            is_shared = [*ids.values()].count(ids.get(images.token, -1)) > 1
            require(not is_shared, "another special token has the image token's id")
            require(len(images.mean) == len(images.std) == 3, "it needs three means and three stds")

    def as_json(self) -> str:
        return json.dumps(asdict(self), indent=1, sort_keys=True)

    def write(self, folder: Path) -> None:
        write_file(folder / SETTINGS_FILE, self.as_json().encode())


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(item) if isinstance(item, list) else item for key, item in fields.items()}
