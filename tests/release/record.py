"""Records the code in this checkout as a release: python -m tests.release.record NAME.

It writes tests/release/NAME, to which the tests beside this file then hold all later code.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import asdict, replace
from pathlib import Path
from unittest import mock

import grpc
from safetensors.torch import load_file, save_file

from kvrelay.core.block_keys import prompt_keys
from kvrelay.core.bundle import FileRecord
from kvrelay.export.bundle_cache import cached_bundle_path
from kvrelay.rpc.worker_messages import job_from_proto
from kvrelay.runner import MultimodalRunner
from kvrelay.v1 import worker_pb2, worker_pb2_grpc
from tests.release import surface
from tests.release.cases import CASES, WIRE, forced_logprobs, gateway_request
from tests.support import tiny_models
from tests.support.cluster import Cluster
from tests.support.reference import noise_image

ROOT = Path(__file__).resolve().parents[2]


def main(name):
    folder = ROOT / "tests" / "release" / name
    folder.mkdir()
    os.chdir(folder)  # so that manifests name their models by relative paths
    write_json("surface.json", surface.describe())
    buf = Path(sys.executable).with_name("buf")
    subprocess.check_call(
        [buf, "build", ROOT / "protos", "--exclude-source-info", "-o", "protos.binpb"]
    )
    Path("picture.png").write_bytes(noise_image(0).data)
    for family in {case.family for case in CASES}:
        write_model(family, Path("models", family))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["KVRELAY_CACHE"] = scratch
        results = {str(case): record_case(case, Path(scratch)) for case in CASES}
        write_json("results.json", results | {"wire": record_wire(Path(scratch))})


def write_json(name, sections):
    """One line an entry, so that the file can be read and searched."""

    def section(entries):
        return ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items())

    body = ",\n".join(f' "{key}": {{\n{section(value)}\n }}' for key, value in sections.items())
    Path(name).write_text(f"{{\n{body}\n}}\n")


def write_model(family, folder):
    """Half as wide as the tests' other models, and in 16 bits, to keep the repository small."""
    narrow = {"hidden_size": 32, "intermediate_size": 32}
    with mock.patch.dict(tiny_models.TEXT, narrow), mock.patch.dict(tiny_models.VISION, narrow):
        tiny_models.write_tiny_model(family, folder)
    for path in folder.glob("*.safetensors"):
        save_file({k: v.bfloat16() for k, v in load_file(path).items()}, path, {"format": "pt"})


def record_case(case, scratch):
    bundle = case.export(Path(), scratch / str(case))
    if case.stored:
        copy = shutil.copytree(bundle.path, Path("bundles", str(case)))
        bundle = without_source_paths(replace(bundle, path=copy))
    runner = MultimodalRunner(bundle.path, threads=1)
    position = runner.prefill(case.chat(Path()))
    if case.stored:
        Path("kv").mkdir(exist_ok=True)
        runner.save_kv(Path("kv", f"{case}.safetensors"))
    return {
        "fingerprint": asdict(bundle.fingerprint),
        "digest": bundle.fingerprint.digest,
        "cached_as": cached_bundle_path(f"owner/{case.family}", case.options).name,
        "position": position,
        "logprobs": [[round(value, 5) for value in row] for row in forced_logprobs(runner)],
    }


def without_source_paths(bundle):
    """A .pt2 keeps each node's stack trace, which names folders of the machine that wrote it."""
    for path in bundle.path.glob("*.pt2"):
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in members.items():
                if name.endswith(".json"):
                    data = re.sub(rb'(File \\")[^"]*/', rb"\1", data)
                archive.writestr(zipfile.ZipInfo(name), data)
        bundle.files[path.name] = FileRecord.of(path)
    bundle.write_manifest()
    return bundle


def record_wire(scratch):
    """One request across the split, as real workers answered it."""
    bundle = WIRE.export(Path(), scratch / "wire")
    request = gateway_request(Path(), bundle)
    Path("wire").mkdir()
    Path("wire/decode-request.binpb").write_bytes(request.SerializeToString())
    with Cluster(bundle.path, scratch).start() as cluster:
        with grpc.insecure_channel(cluster.prefill[0].address) as channel:
            ask = worker_pb2.PrefillRequest(fingerprint=request.fingerprint, prompt=request.prompt)
            for index, event in enumerate(worker_pb2_grpc.PrefillServiceStub(channel).Prefill(ask)):
                Path(f"wire/prefill-{index:02}.binpb").write_bytes(event.SerializeToString())
        with grpc.insecure_channel(cluster.decode[0].address) as channel:
            request.prefill_address = cluster.prefill[0].address
            _, *events = worker_pb2_grpc.DecodeServiceStub(channel).Decode(request)
    keys = prompt_keys(job_from_proto(request).prompt, bundle.config)
    return {
        "block_keys": [key.hex() for key in keys],
        "token_ids": [event.token.id for event in events],
        "logprobs": [round(event.token.logprobs.chosen.logprob, 5) for event in events],
    }


if __name__ == "__main__":
    main(*sys.argv[1:])
