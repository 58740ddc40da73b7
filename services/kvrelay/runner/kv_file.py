"""A runner's KV and position as one safetensors file. docs/python.md gives the format."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from kvrelay.core.cache_layout import GroupKind, KVDType
from kvrelay.core.errors import DamagedKVError, MismatchError, shorten
from kvrelay.core.fingerprint import Fingerprint
from kvrelay.core.job import PlacedImage, PrefillResult, Prompt, TokenRange
from kvrelay.core.request import Detail, Image
from kvrelay.hub.cache_entries import bundle_with

FORMAT = "kvrelay-kv"
FORMAT_VERSION = 3  # of int8 KV. float16 is written as 2 with a recurrent state, and else as 1

Tensors = dict[str, NDArray[Any]]

_TENSOR_NAMES = {GroupKind.FULL: "kv", GroupKind.CROSS: "cross_kv", GroupKind.RECURRENT: "state"}


@dataclass(frozen=True)
class KVState:
    """All that a handoff carries, and the prompt that it belongs to."""

    prompt: Prompt
    result: PrefillResult
    contents: dict[GroupKind, bytes]  # a runner's layout has at most one group of each kind
    dtype: KVDType

    def check_sizes(self, expected: dict[GroupKind, int]) -> None:
        for kind, name in _TENSOR_NAMES.items():
            size, right = len(self.contents.get(kind, b"")), expected.get(kind, 0)
            if size != right:
                raise DamagedKVError(f"{name} has {size} bytes, not {right}")


def write_kv_file(path: Path, state: KVState, fingerprint: Fingerprint) -> None:
    """A reader finds the old file or the whole new one, even after a power cut."""
    images, is_int8 = state.prompt.images, state.dtype is KVDType.INT8
    stored_as = np.uint8 if is_int8 else np.float16
    tensors: Tensors = {
        "token_ids": np.array(state.prompt.token_ids, np.int32),
        "kv": np.frombuffer(state.contents[GroupKind.FULL], stored_as),
        "hidden": np.frombuffer(state.result.hidden, np.float32),
        "cross_kv": np.frombuffer(state.contents.get(GroupKind.CROSS, b""), stored_as),
        "cross_mask": np.frombuffer(state.result.cross_mask, np.uint8),
        **{f"image.{i}": np.frombuffer(each.image.data, np.uint8) for i, each in enumerate(images)},
    }
    if recurrent := state.contents.get(GroupKind.RECURRENT):
        tensors["state"] = np.frombuffer(recurrent, np.uint8)
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION if is_int8 else 2 if recurrent else 1),
        "fingerprint": json.dumps(asdict(fingerprint)),
        "position": str(state.result.start_pos),
        "images": json.dumps([{"detail": i.image.detail, "spans": i.spans} for i in images]),
    }
    metadata["sha256"] = checksum(metadata, tensors)
    with TemporaryDirectory(prefix=".kvrelay-", dir=path.parent) as folder:
        draft = Path(folder) / "draft"
        try:
            save_file(tensors, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)


def read_kv_file(path: Path, fingerprint: Fingerprint) -> KVState:
    """Raises DamagedKVError, or MismatchError for another model, format or release."""
    path.open("rb").close()  # for the system's own words on a missing file or a folder
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _require_known_format(path, metadata)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if metadata["sha256"] != checksum(metadata, tensors):
            raise DamagedKVError(f"the KV file {path} is damaged: it does not match its checksum")
        _require_same_model(path, fingerprint, Fingerprint(**json.loads(metadata["fingerprint"])))
        return _state(metadata, tensors)
    except KeyError as error:
        raise DamagedKVError(f"the KV file {path} is damaged: it lacks {error}") from error
    except (SafetensorError, ValueError, TypeError) as error:
        raise DamagedKVError(
            f"{path} is cut short, damaged or not a KV file: {shorten(str(error), 120)}"
        ) from error


def checksum(metadata: dict[str, str], tensors: Tensors) -> str:
    fields = {key: value for key, value in metadata.items() if key != "sha256"}
    digest = hashlib.sha256(json.dumps(fields, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"\n{name} {tensor.dtype} {tensor.size}\n".encode())
        digest.update(tensor.data)
    return digest.hexdigest()


def _require_known_format(path: Path, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise MismatchError(f"{path} is a safetensors file, but not a KV file of kvrelay")
    if (version := int(metadata["format_version"])) > FORMAT_VERSION:
        raise MismatchError(
            f"the KV file {path} has format {shorten(version)}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade kvrelay"
        )


def _require_same_model(path: Path, ours: Fingerprint, theirs: Fingerprint) -> None:
    """A model that was exported again has left its earlier bundle in the cache."""
    try:
        ours.require_same(theirs, f"the KV file {path}")
    except MismatchError as error:
        if folder := bundle_with(theirs):
            raise MismatchError(
                f"{error}. It was saved with the bundle {folder}; give that folder as the model"
            ) from None
        raise


def _state(metadata: dict[str, str], tensors: Tensors) -> KVState:
    images = tuple(
        PlacedImage(
            Image(tensors[f"image.{index}"].tobytes(), Detail(entry["detail"])),
            tuple(TokenRange(int(start), int(length)) for start, length in entry["spans"]),
        )
        for index, entry in enumerate(json.loads(metadata["images"]))
    )
    hidden, mask = tensors["hidden"].tobytes(), tensors["cross_mask"].tobytes()
    return KVState(
        Prompt(tuple(map(int, tensors["token_ids"])), images),
        PrefillResult(int(metadata["position"]), hidden, mask),
        {kind: tensors[name].tobytes() for kind, name in _TENSOR_NAMES.items() if name in tensors},
        KVDType.INT8 if int(metadata["format_version"]) >= 3 else KVDType.FLOAT16,
    )
