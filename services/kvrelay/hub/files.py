"""Locates a model's files in a folder or a Hugging Face repository, and downloads them.

When a file is missing or in a format that kvrelay does not read, the error says what to give.
"""

import errno
import glob
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import huggingface_hub

from kvrelay.core.bundle import MANIFEST, is_bundle
from kvrelay.core.errors import ModelError, shorten
from kvrelay.core.files import read_json

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
MODULES = "modules.json"  # of sentence-transformers
MODELOPT_CONFIG = "hf_quant_config.json"  # NVIDIA's quantizer may leave config.json unchanged
GPTQ_CONFIG, AWQ_CONFIG = "quantize_config.json", "quant_config.json"  # and so may these two

META_SUFFIXES = (".pth", ".pt")
_META_SHARDS = "consolidated.[0-9][0-9].pth"
_ORIGINAL = "give the Hugging Face model that it was made from, with safetensors weights"
# By file name: what the file is, and the way out.
_OTHER_FORMATS = {
    "*.gguf": f"a GGUF file, for llama.cpp; {_ORIGINAL}",
    "adapter_model.*": f"a PEFT adapter's weights; give a folder that has its {ADAPTER_CONFIG}",
    "*.onnx": f"an ONNX model; {_ORIGINAL}",
    "tf_model*.h5": f"a TensorFlow checkpoint; {_ORIGINAL}",
    "flax_model*.msgpack": f"a Flax checkpoint; {_ORIGINAL}",
}
_PARTS_OF_A_FOLDER = ("*.safetensors", "*.json", "pytorch_model*.bin")

# All that describes a model and its prompts, tekken.json included.
SMALL_FILES = ("*.json", "*.jinja", "tokenizer.model")
# What an encoder may have in place of a tokenizer.json.
VOCABULARIES = ("vocab.txt", "merges.txt", "sentencepiece.bpe.model", "spiece.model")
_WEIGHTS_FILES = "model.safetensors", "pytorch_model.bin"
_IN_FOLDERS = "*/*"
_CONFIGS = (CONFIG, ADAPTER_CONFIG, MODELOPT_CONFIG, GPTQ_CONFIG, AWQ_CONFIG, MANIFEST)

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


def weights_names(config: Mapping[str, Any]) -> list[str]:
    """The weights file or index of a Hugging Face folder, in the order that transformers tries."""
    if named := config.get("transformers_weights"):
        return [Path(str(named)).name]
    return [name for file in _WEIGHTS_FILES for name in (file, f"{file}.index.json")]


def find_meta_checkpoint(model: str) -> Path | None:
    path = Path(model)
    if path.is_file():
        _refuse_other_file(path)
    if path.suffix in META_SUFFIXES and not path.exists():
        raise ModelError(f"the checkpoint {shorten(model, 200)} does not exist")
    if path.is_file() and not path.match(_META_SHARDS):
        return path
    folder = path.parent if path.is_file() else path
    if len(shards := sorted(folder.glob(_META_SHARDS))) > 1:
        raise ModelError(
            f"{folder} holds a checkpoint in {len(shards)} model-parallel parts, which is not "
            "supported; use the model's Hugging Face form"
        )
    if path.is_file():
        return path
    found = shards or sorted(folder.glob("consolidated.pth"))
    return found[0] if found and not (folder / CONFIG).exists() else None


def _refuse_other_file(path: Path) -> None:
    """A single file is taken for a Meta checkpoint, unless its name says that it is not one."""
    if cause := _other_format(path.name):
        raise ModelError(f"{path} is {cause}")
    if any(fnmatch(path.name.lower(), pattern) for pattern in _PARTS_OF_A_FOLDER):
        raise ModelError(
            f"{path} is one file of a model; give its folder, {path.absolute().parent}"
        )


def missing_file(model: str, wanted: str, present: Iterable[str]) -> ModelError:
    """The error for a folder or repository that holds the `present` files and lacks `wanted`."""
    if wanted in ADAPTER_WEIGHTS:
        return ModelError(
            f"{model} has an {ADAPTER_CONFIG} but no {wanted}; give the folder that PEFT saved"
        )
    for name in sorted(present):
        if cause := _other_format(name):
            return ModelError(f"{model} has no {wanted}: its {name} is {cause}")
    return ModelError(
        f"{model} has no {wanted}; give a Hugging Face model with config.json and its "
        "weights, a LoRA adapter, a Meta checkpoint or a bundle"
    )


def _other_format(name: str) -> str | None:
    known = _OTHER_FORMATS.items()
    return next((cause for pattern, cause in known if fnmatch(name.lower(), pattern)), None)


@dataclass(frozen=True)
class Location:
    """A model's files, in a local folder or at one `commit` of a Hugging Face repository.

    The configs are in `folder` from the start. Other files are downloaded when they are asked for.
    """

    model: str
    folder: Path
    commit: str | None = None

    @classmethod
    def of(cls, model: str, revision: str | None) -> "Location":
        return cls(model, Path(model)) if Path(model).exists() else cls.on_hub(model, revision)

    @classmethod
    def on_hub(cls, model: str, revision: str | None) -> "Location":
        # A branch may move between two downloads, so the later ones name the commit of the first.
        snapshot = download(model, revision, _CONFIGS)
        return cls(model, snapshot, commit=snapshot.name)

    def file_names(self) -> set[str]:
        here = {path.name for path in self.folder.glob("*")}
        return here.union(_hub_file_names(self.model, self.commit)) if self.commit else here

    def config(self) -> Path:
        if is_bundle(self.folder):
            raise ModelError(
                f"{self.model} is a bundle already, so it cannot be exported again or have an "
                "adapter merged into it; give it as MODEL, with --adapter for any adapter"
            )
        if not (self.folder / CONFIG).is_file():
            raise missing_file(self.model, CONFIG, self.file_names())
        return self.folder / CONFIG

    def weights(self, names: Sequence[str]) -> Path:
        """The first of `names` that the model has, with its shards and the small files.

        No other weights are fetched: a repository may hold the same ones in several forms.
        """
        for name in names:
            path = self.folder / name
            self.fetch([glob.escape(name), *SMALL_FILES])
            if path.is_file():
                if shards := _shards(path):
                    self.fetch(map(glob.escape, shards))
                return path
        raise missing_file(self.model, names[0], self.file_names())

    def bytes_to_download(self, names: Sequence[str]) -> int:
        """The size of what `weights` would still download. This fetches only the small files."""
        if not self.commit:
            return 0
        self.fetch(SMALL_FILES)
        for name in names:
            path = self.folder / name
            files = (_shards(path) if path.is_file() else None) or {name}
            missing = [each for each in files if not (self.folder / each).is_file()]
            with suppress(Exception):  # it has no such file, or the download will give the cause
                return sum(_size_to_fetch(self, each) for each in missing)
        return 0

    def module_folder(self, name: str, has_weights: bool) -> Path:
        """The folder of one of sentence-transformers' modules, with any config and weights."""
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise ModelError(f"{MODULES} names {shorten(name)}, which is no folder of the model")
        for weights in _WEIGHTS_FILES:
            # The model's own config is named too, since the Hub's client warns of an empty match.
            self.fetch([CONFIG, f"{name}/{CONFIG}", f"{name}/{weights}"], ignored=None)
            if not has_weights or (self.folder / name / weights).is_file():
                break
        return self.folder / name

    def fetch(self, patterns: Iterable[str], ignored: str | None = _IN_FOLDERS) -> None:
        if self.commit:
            download(self.model, self.commit, patterns, ignored)


def _shards(weights: Path) -> set[str]:
    homes = read_json(weights).get("weight_map") if weights.suffix == ".json" else None
    return set(map(str, homes.values())) if isinstance(homes, dict) else set()


def download(
    model: str, revision: str | None, patterns: Iterable[str], ignored: str | None = _IN_FOLDERS
) -> Path:
    """Download the files that match. The returned folder's name is the commit."""
    try:
        return Path(
            huggingface_hub.snapshot_download(
                model, revision=revision, allow_patterns=list(patterns), ignore_patterns=ignored
            )
        )
    except Exception as error:  # the Hub client also lets its HTTP library's errors through
        raise ModelError(_explain(model, revision, error)) from error


def _hub_file_names(model: str, revision: str | None) -> list[str]:
    """The repository's files. Empty if the Hub cannot be reached, so cached models work."""
    try:
        return huggingface_hub.HfApi().list_repo_files(model, revision=revision)
    except Exception:
        return []


def _size_to_fetch(model: Location, name: str) -> int:
    """Nothing, if another commit has brought the same content into the cache's blobs/."""
    url = huggingface_hub.hf_hub_url(model.model, name, revision=model.commit)
    file = huggingface_hub.get_hf_file_metadata(url)
    return 0 if (model.folder.parents[1] / "blobs" / str(file.etag)).is_file() else file.size or 0


def downloaded(model: str, revision: str | None, name: str) -> Path | None:
    """One of the model's files, if an earlier download has left it here."""
    if not is_id(model):
        return None
    path = huggingface_hub.try_to_load_from_cache(model, name, revision=revision)
    return Path(path) if isinstance(path, str) else None


def is_id(name: str) -> bool:
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return True


def _explain(model: str, revision: str | None, error: Exception) -> str:
    # Imported late: it loads an HTTP client, which a local model should not wait for.
    from huggingface_hub.errors import (
        GatedRepoError,
        RepositoryNotFoundError,
        RevisionNotFoundError,
    )

    name = shorten(model, 200)
    if isinstance(error, GatedRepoError):
        return (
            f"{name} is a gated model; ask for access at https://huggingface.co/{model}, and set "
            "HF_TOKEN to a token of the account that was given it"
        )
    if isinstance(error, RevisionNotFoundError):
        return (
            f"{name} has no revision {shorten(revision or 'main')}; give one of the branches, tags "
            f"or commits at https://huggingface.co/{model}"
        )
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        return (
            f"cannot write {name} into {huggingface_hub.constants.HF_HUB_CACHE}: {error.strerror}; "
            "make room there, or choose another place with HF_HOME"
        )
    if isinstance(error, RepositoryNotFoundError):
        cause = "it was not found; check the name, and for a private model set HF_TOKEN"
    else:
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]
    if revision and not isinstance(error, RepositoryNotFoundError):
        return (
            f"cannot download revision {shorten(revision)} of {name}; check that it is a branch, "
            f"tag or commit there, and that Hugging Face can be reached: {cause}"
        )
    return (
        f"{name} is neither a local path nor a model that could be downloaded from Hugging Face: "
        f"{cause}"
    )
