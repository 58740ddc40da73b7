"""Changes a bundle as its author could: with every checksum made to match."""

import json
import shutil
from contextlib import contextmanager
from dataclasses import asdict

from safetensors import safe_open
from safetensors.torch import load_file, save_file

from kvrelay.core.bundle import MANIFEST, FileRecord, _checksum
from kvrelay.runner import Chat, GenerationConfig, Message, MultimodalRunner
from tests.workers.fleet import picture


def as_downloaded(bundle, cache):
    """A copy in the place where the Hub's client would put it."""
    return shutil.copytree(bundle.path, cache / "models--owner--bundle" / "snapshots" / ("a" * 40))


@contextmanager
def forged_manifest(folder):
    manifest = json.loads((folder / MANIFEST).read_bytes())
    del manifest["sha256"]
    yield manifest
    (folder / MANIFEST).write_text(json.dumps(manifest | {"sha256": _checksum(manifest)}))


def forge_file(folder, name, data):
    (folder / name).unlink(missing_ok=True)  # an earlier load may still have it mapped
    (folder / name).write_bytes(data)
    with forged_manifest(folder) as manifest:
        manifest["files"][name] = asdict(FileRecord.of(folder / name))


@contextmanager
def forged_tensors(folder, name):
    """Yields the tensors and the metadata of a safetensors file."""
    with safe_open(folder / name, "pt") as file:
        tensors, metadata = load_file(folder / name), file.metadata()
    yield tensors, metadata
    save_file({key: it.contiguous() for key, it in tensors.items()}, folder / "draft", metadata)
    forge_file(folder, name, (folder / "draft").read_bytes())


def answer_of(model, with_picture=False, **options):
    parts = ("Hello", *[picture("red")] * with_picture)
    config = GenerationConfig(seed=1, max_new_tokens=3, logprobs=2)
    runner = MultimodalRunner(model, threads=1, **options)
    return runner.generate(Chat((Message("user", parts),)), config).logprobs
