"""A bundle: one folder with a manifest and all that serving a model needs."""

import hashlib
import json
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from kvrelay.core.config import ModelConfig
from kvrelay.core.config_limits import check_config
from kvrelay.core.errors import BundleError, ModelError, one_line
from kvrelay.core.files import write_file
from kvrelay.core.fingerprint import Fingerprint, digest_of
from kvrelay.core.hub_origin import HubOrigin
from kvrelay.core.manifest_checks import (
    MAX_MANIFEST_BYTES,
    check_files,
    check_pieces,
    check_texts,
    programs_in,
)
from kvrelay.core.old_manifests import check_old_manifest, upgraded_pieces
from kvrelay.core.stored_config import read_config, write_config
from kvrelay.core.stored_values import require, require_within
from kvrelay.core.verified_files import has_digest

FORMAT_VERSION = 9  # which export writes. Every earlier one is read too
_FIRST_WITH_CHECKSUM = 5
_FIRST_FROM_THE_HUB = 6
_CHECKSUM = "sha256"
MANIFEST = "kvrelay-bundle.json"
PROMPT_FOLDER = "prompt"
TABLES = "tables.safetensors"
PACKED_WEIGHTS = "weights.bin"
REWRITES = "rewrites.safetensors"  # what LoRA adapters need to run beside the bundle
DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_OF_A_PIECE = re.compile(r"(text|vision)\.[\w.]+\.(ptd|safetensors)|\w+-[0-9a-f]{12,}\.pt[e2]")

_BAD_VALUES = (
    *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError),
    *(RuntimeError, AssertionError),
)


class BackendName(StrEnum):
    EXECUTORCH = "executorch"
    EXPORTED = "exported"
    EAGER = "eager"


class Kernels(StrEnum):
    """What runs the decoder on the executorch backend."""

    NATIVE = "native"  # kvrelay's own kernels
    XNNPACK = "xnnpack"  # every piece is an ExecuTorch program, run in ExecuTorch's runtime


@dataclass(frozen=True)
class FileRecord:
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "FileRecord":
        with path.open("rb") as file:
            return cls(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


@dataclass(frozen=True)
class Bundle:
    """`pieces` maps each piece's name to the entry that its backend needs to load it.

    `export_flags` are those that `kvrelay export` needs to write the bundle again.
    `reader_version` rises with each correction to how export reads a model's files.
    `generation_config` is the model's generation_config.json. The fingerprint leaves it out.
    `local_path` is where `model` was, if that is a relative path.
    """

    path: Path
    model: str
    config: ModelConfig
    fingerprint: Fingerprint
    pieces: dict[str, dict[str, Any]]
    files: dict[str, FileRecord]
    export_flags: list[str] = field(default_factory=list)
    reader_version: int = 0
    generation_config: dict[str, Any] = field(default_factory=dict)
    local_path: str | None = None
    format_version: int = FORMAT_VERSION

    @property
    def origin(self) -> HubOrigin | None:
        """Where on the Hub it is from. None of such a bundle's own programs is ever loaded."""
        return HubOrigin.of(self.path)

    @property
    def name(self) -> str:
        """What it is served as by default. A stranger's `model` could claim another's name."""
        return origin.repository if (origin := self.origin) else self.model

    @property
    def backend(self) -> BackendName:
        return BackendName(self.fingerprint.backend)

    @property
    def kernels(self) -> Kernels:
        return Kernels.XNNPACK if "--kernels=xnnpack" in self.export_flags else Kernels.NATIVE

    @property
    def serving_fingerprint(self) -> Fingerprint:
        """What services compare, and what names the files of the disk tier.

        A manifest with no checksum can be damaged where no other file shows it, as in its
        `rope_theta`. So this also covers its config and pieces, as they were read.
        """
        if self.format_version >= _FIRST_WITH_CHECKSUM:
            return self.fingerprint
        as_read = _checksum({"config": write_config(self.config), "pieces": self.pieces})
        weights = f"{self.fingerprint.weights}:manifest-{as_read[:12]}"
        return replace(self.fingerprint, weights=weights)

    @property
    def stored_weights(self) -> str:
        """A short digest of the numbers that export wrote, whose last bits its CPU can change."""
        names = sorted(name for name in self.files if name.endswith((".bin", ".ptd", "tensors")))
        return digest_of(self.files[name].sha256 for name in names if "/" not in name)[:8]

    @property
    def is_batch_invariant(self) -> bool:
        """Whether a row's logits are the same, bit for bit, whatever shares its step."""
        return self.backend is BackendName.EXECUTORCH

    @property
    def context_was_chosen(self) -> bool:
        return any(flag.startswith("--max-seq-length") for flag in self.export_flags)

    @property
    def prompt_folder(self) -> Path:
        return self.path / PROMPT_FOLDER

    @classmethod
    def open(cls, path: Path, only: str = "") -> "Bundle":
        """Read the manifest, check it, and check that every file is there at its full size.

        With `only`, just the files of that folder need be there.
        """
        with _reading_manifest(path):
            bundle = cls._of(path, manifest := _read_manifest(path))
            bundle._check_sizes(only)
            if bundle.format_version < _FIRST_WITH_CHECKSUM and not only:
                check_old_manifest(path, manifest, bundle.config)
        return bundle

    @classmethod
    def read(cls, path: Path) -> "Bundle":
        """Read the manifest and check it, where the other files may have yet to be downloaded."""
        with _reading_manifest(path):
            return cls._of(path, _read_manifest(path))

    @classmethod
    def _of(cls, path: Path, manifest: dict[str, Any]) -> "Bundle":
        version = _checked_version(path, manifest)
        bundle = cls(
            path,
            manifest["model"],
            read_config(manifest["config"], manifest.get("config_format", version)),
            Fingerprint(**manifest["fingerprint"]),
            upgraded_pieces(manifest["pieces"]) if version < 6 else manifest["pieces"],
            {name: FileRecord(**record) for name, record in manifest["files"].items()},
            manifest.get("export_flags", []),
            manifest.get("reader_version", 0),
            dict(manifest.get("generation_config", {})),
            manifest.get("local_path"),
            version,
        )
        check_texts(manifest, is_foreign=bundle.origin is not None)
        check_files(manifest["files"])
        check_config(bundle.config)
        check_pieces(bundle.pieces, manifest["files"])
        require(bundle.fingerprint.backend in list(BackendName), "its backend is unknown")
        if bundle.origin and (cause := bundle._why_it_needs_trust()):
            raise BundleError(
                f"{bundle.name} is not run from the Hub: {cause}. Ask its author to export it "
                "again with this release's defaults. If you trust the author with this machine, "
                f"run `{bundle.origin.download_command} --local-dir DIR`, and give DIR"
            )
        return bundle

    def _why_it_needs_trust(self) -> str | None:
        programs = programs_in(self.pieces)
        if self.format_version < _FIRST_FROM_THE_HUB:
            return f"it has format {self.format_version}, whose programs cannot be checked"
        if programs and self.backend is not BackendName.EXECUTORCH:
            return "loading its .pt2 programs could run any code"
        if not all("description" in entry and "tensors" not in entry for entry in programs):
            return "its .pte programs have no description from which to build them here"
        return None

    def write_manifest(self) -> None:
        fields = asdict(self) | {"config": write_config(self.config)}
        del fields["path"], fields["format_version"]
        manifest = {"format_version": FORMAT_VERSION, **fields}
        manifest[_CHECKSUM] = _checksum(manifest)
        write_file(self.path / MANIFEST, json.dumps(manifest, indent=1).encode())

    def verify(self, folder: str = "") -> None:
        """Check the digest of every file, or of those in one folder, before they are trusted.

        A file that has matched before, and has not changed since, is not read again.
        """
        for name, record in self.files.items():
            if name.startswith(folder) and not has_digest(self.path / name, record.sha256):
                raise self.damaged(f"{name} does not match its checksum")

    @contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        """Yield a file's path, and afterwards check that the folder still holds this bundle.

        Export can replace the folder after `verify`, while a worker loads. The worker would then
        run the new weights under the old fingerprint.
        """
        try:
            yield self.path / name
        finally:
            manifest = (self.path / MANIFEST).read_bytes() if is_bundle(self.path) else b""
            if self.files[name].sha256.encode() not in manifest:
                raise BundleError(
                    f"the bundle {self.path} was replaced or moved while it was being loaded; "
                    "start again"
                )

    def _check_sizes(self, folder: str) -> None:
        for name, record in self.files.items():
            if not name.startswith(folder):
                continue
            file = self.path / name
            if not file.is_file():
                raise self.damaged(f"{name} is missing")
            if file.stat().st_size != record.size:
                raise self.damaged(f"{name} has {file.stat().st_size} bytes, not {record.size}")

    @property
    def export_command(self) -> str:
        """The command that writes this bundle again. A stranger's flags could name any file."""
        if self.origin:
            return "kvrelay export MODEL --out DIR"
        command = ["kvrelay", "export", self.model, "--out", str(self.path)]
        return shlex.join([*command, "--backend", self.fingerprint.backend, *self.export_flags])

    def damaged(self, cause: str) -> BundleError:
        return _damaged(self.path, cause, self.export_command)

    @contextmanager
    def blaming(self, part: str, *library_errors: type[Exception]) -> Iterator[None]:
        """For a block that builds something from the bundle's values, and fails if they are bad."""
        errors: tuple[type[Exception], ...] = (*_BAD_VALUES, *library_errors)
        try:
            yield
        except BundleError:
            raise
        except errors as error:
            raise self.damaged(f"{part} cannot be loaded ({one_line(error)})") from error


def is_bundle(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def is_exported(name: str) -> bool:
    """Whether export gives that name to a file or folder at the top of a bundle."""
    fixed = MANIFEST, PROMPT_FOLDER, TABLES, PACKED_WEIGHTS, REWRITES
    return name in fixed or bool(_OF_A_PIECE.fullmatch(name))


def is_stock_program(path: Path) -> bool:
    """Whether the name is that of a whole model from ExecuTorch's export_llama."""
    return path.suffix.lower() in (".pte", ".pt2") and not path.is_dir()


def refuse_stock_program(path: Path) -> None:
    if is_stock_program(path):
        raise ModelError(
            f"{path} is a stock ExecuTorch program, whose KV cannot be relayed, so only "
            "`kvrelay run` takes it; export a bundle from the Hugging Face model or Meta "
            "checkpoint that it was made from: kvrelay export MODEL --out DIR"
        )


def _read_manifest(path: Path) -> dict[str, Any]:
    require_within("its size", (path / MANIFEST).stat().st_size, 0, MAX_MANIFEST_BYTES)
    return json.loads((path / MANIFEST).read_bytes())


@contextmanager
def _reading_manifest(path: Path) -> Iterator[None]:
    try:
        yield
    except BundleError:
        raise
    except (*_BAD_VALUES, OSError, ModelError) as error:
        command = f"kvrelay export MODEL --out {shlex.quote(str(path))}"
        raise _damaged(
            path, f"it has no readable {MANIFEST} ({one_line(error)})", command
        ) from error


def _damaged(path: Path, cause: str, export_command: str) -> BundleError:
    if origin := HubOrigin.of(path):
        return BundleError(
            f"the bundle {origin.repository} is damaged: {cause}; fetch it again with "
            f"`{origin.download_command} --force-download`, and if that fails too, tell its author"
        )
    return BundleError(
        f"the bundle {path} is damaged: {cause}; write it again with: {export_command}"
    )


def _checksum(content: dict[str, Any]) -> str:
    """A digest of the values alone, whatever an editor did to spaces, key order or 1.0."""

    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    values = json.loads(json.dumps(content), parse_float=number)
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _checked_version(path: Path, manifest: dict[str, Any]) -> int:
    """A checksum that is there is checked whatever the version says, since that may be damaged."""
    version: int = manifest["format_version"]
    require_within("format_version", version, 1, 1 << 16)
    if _CHECKSUM in manifest or _FIRST_WITH_CHECKSUM <= version <= FORMAT_VERSION:
        content = {key: value for key, value in manifest.items() if key != _CHECKSUM}
        if manifest.get(_CHECKSUM) != _checksum(content):
            raise ValueError("it does not match its checksum")
    if version > FORMAT_VERSION:
        other = f", or write it again with: kvrelay export MODEL --out {shlex.quote(str(path))}"
        raise BundleError(
            f"the bundle {path} has format {version}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade kvrelay{'' if HubOrigin.of(path) else other}"
        )
    return version
