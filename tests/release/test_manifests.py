"""A changed manifest is refused, or changes nothing, or at least misleads no sound service."""

import json
import random
import shutil
from dataclasses import replace

import pytest

from kvrelay.core.bundle import MANIFEST, Bundle, _checksum
from kvrelay.core.errors import BundleError
from kvrelay.core.layers import Rotary, Yarn
from kvrelay.core.stored_config import read_config
from kvrelay.gateway.fleet.pools import WorkerAddress
from kvrelay.kv.block_files import SUBFOLDER
from kvrelay.worker.settings import DiskSettings
from tests.release.cases import CASES, LATEST
from tests.support.stack import stack
from tests.workers.fleet import failure_of, job_of, text, until

__all__ = ["stack"]

LLAMA = LATEST / "bundles" / "llama-executorch"


def changes(data, count):
    """Seeded changes of one character that is not white space: half of them a digit for a digit."""
    rng = random.Random(0)
    digits = [at for at, byte in enumerate(data) if chr(byte).isdigit()]
    others = [at for at, byte in enumerate(data) if not chr(byte).isspace()]
    for number in range(count):
        at = rng.choice(digits if number % 2 else others)
        pool = b"0123456789" if number % 2 else b'0123456789abcdefghijklmnopqrstuvwxyz_.-,:" '
        yield data[:at] + bytes([rng.choice(pool.replace(data[at : at + 1], b""))]) + data[at + 1 :]


def opened(folder, manifest):
    """As a worker would have it, or None if it is refused as damaged."""
    (folder / MANIFEST).write_bytes(manifest)
    try:
        bundle = Bundle.open(folder)
        bundle.verify()
    except BundleError as error:
        assert "is damaged" in str(error) or b'"sha256"' not in manifest[-90:]
        return None
    return bundle


def changed(source, folder, old, new):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    manifest = (folder / MANIFEST).read_text()
    assert old in manifest
    (folder / MANIFEST).write_text(manifest.replace(old, new, 1))
    return folder


@pytest.fixture
def new(bundle_of, tmp_path):
    return Bundle.open(shutil.copytree(bundle_of("llama").path, tmp_path / "new"))


def test_each_change_to_a_new_manifest_is_refused_or_changes_nothing(new):
    results = [opened(new.path, each) for each in changes((new.path / MANIFEST).read_bytes(), 200)]
    assert all(each in (None, new) for each in results) and results.count(None) > 190


@pytest.mark.parametrize(
    ("old", "changed_to"),
    [
        *(('"format_version": 9', f'"format_version": {digit}') for digit in "012345678"),
        ('\n "sha256"', '\n "sha257"'),
        ('"format_version"', '"format_versiom"'),
    ],
)
def test_no_change_switches_the_checksum_off(new, tmp_path, old, changed_to):
    with pytest.raises(BundleError, match=r"is damaged.* kvrelay export"):
        Bundle.open(changed(new.path, tmp_path / "copy", old, changed_to))


@pytest.mark.parametrize("source", [None, LLAMA, LATEST / "bundles" / "qwen2-executorch-int4"])
def test_a_manifest_that_an_editor_saved_again_still_opens(new, tmp_path, source):
    bundle = Bundle.open(shutil.copytree(source, tmp_path / "old")) if source else new
    fields = json.loads((bundle.path / MANIFEST).read_bytes())
    again = json.dumps(fields, indent="\t", sort_keys=True).replace(".0,", ",")
    for encoding in "utf-8-sig", "utf-16":
        saved = opened(bundle.path, again.replace("\n", "\r\n").encode(encoding))
        assert saved == bundle and saved.serving_fingerprint == bundle.serving_fingerprint


@pytest.mark.parametrize("case", CASES, ids=str)
def test_few_changes_to_an_old_manifest_pass_and_none_keeps_the_fingerprint(case, tmp_path):
    sound = Bundle.open(shutil.copytree(case.bundle, tmp_path / "copy"))
    results = [
        opened(sound.path, each) for each in changes((sound.path / MANIFEST).read_bytes(), 30)
    ]
    passed = [each for each in results if each]
    assert all(each.pieces == sound.pieces for each in passed)
    unseen = [each for each in passed if each.config != sound.config]
    assert len(unseen) <= 3
    assert all(each.serving_fingerprint != sound.serving_fingerprint for each in unseen)


@pytest.mark.parametrize(
    ("name", "old", "changed_to", "cause"),
    [
        ("phi3-executorch", '"offset": 768', '"offset": 769', "no project.weight of 8192 bytes"),
        ("phi3-executorch", '"offset": 57344', '"offset": 57600', "no mlp_gain"),
        ("phi3-executorch", '"offset": 56832', '"offset": 55808', "no up.scale"),
        ("phi3-executorch", '"mlp_gain"', '"mlp_gaim"', "a tensor of text.0.out.ptd"),
        ("phi3-executorch", '"theta": 10000.0', '"theta": 10001.0', "differ in rotary"),
        ("phi3-executorch", '"tensors"', '"tensort"', "text.0.in's keys"),
        ("gemma4-executorch", '"kv_from": 2', '"kv_from": 0', "whose KV layer 3 reads"),
        ("llama-executorch", '"norm_eps": 1e-05', '"norm_eps": 1e-06', "text.0.in's options"),
        ("llama-executorch", '"vocab_size": 512', '"vocab_size": 502', "text.head's project"),
        ("llama-executorch", '"kv_heads": 2', '"kv_heads": 1', "kv_layout"),
        ("llama-executorch", '"generation_config"', '"generation_confih"', "unknown keys"),
        ("llama-executorch", '"tokenizer": "e', '"tokenizer": "f', "tokenizer's digest"),
        ("llama-executorch-int4", '"int4-9', '"int4-8', "the quantization"),
        ("lfm2-executorch-int4", '"taps": 3', '"taps": 4', "one kind and size"),
        ("qwen3_vl-eager", '"eps": 1e-06', '"eps": 1e-07', "vision.in's options"),
    ],
)
def test_what_an_old_manifest_says_twice_must_agree(tmp_path, name, old, changed_to, cause):
    with pytest.raises(BundleError, match=f"is damaged.*{cause}"):
        Bundle.open(changed(LATEST / "bundles" / name, tmp_path, old, changed_to))


async def test_a_changed_rope_theta_misleads_no_sound_worker(stack, tmp_path):
    sound, job = Bundle.open(LLAMA), job_of(text(200))
    damaged = Bundle.open(changed(LLAMA, tmp_path / "copy", "100000.0", "900000.0"))
    assert damaged.fingerprint == sound.fingerprint
    stack.bundle_of = lambda *_: sound
    await stack.start(disk=(disk := DiskSettings(tmp_path)))
    (decode,), wrong = stack.decode, await stack.fleet.prefill(bundle=damaged)
    other = await stack.fleet.decode(bundle=damaged, disk=disk)

    assert "differs in weights" in (await failure_of(decode.start(job, wrong))).details()
    misled = await other.ask(job)
    await until(lambda: len(list((tmp_path / SUBFOLDER).glob("*.kv"))) == 3)
    answer = await decode.ask(job)
    assert answer.started.cached_positions == 0 and answer.tokens != misled.tokens

    gateway = await stack.gateway(decode=[WorkerAddress.parse(other.address)])
    (worker,) = await gateway.client.status()
    assert "differs in weights" in worker.reason
    assert (await stack.client.generate(text(9), max_tokens=1)).token_ids


def test_a_new_bundle_is_served_under_its_own_fingerprint(new):
    assert new.serving_fingerprint == new.fingerprint
    assert replace(new, format_version=4).serving_fingerprint != new.fingerprint


def test_format_5_is_format_4_with_a_checksum(tmp_path):
    old = Bundle.open(shutil.copytree(LATEST / "bundles" / "qwen3_5-executorch", tmp_path / "old"))
    manifest = json.loads((old.path / MANIFEST).read_bytes()) | {"format_version": 5}
    manifest.pop("config_format", None)
    manifest["sha256"] = _checksum(manifest)
    assert opened(old.path, json.dumps(manifest).encode()) == replace(old, format_version=5)


@pytest.mark.parametrize("version", [2, 3, 4, 5])
def test_yarn_and_linear_scaling_are_read_under_their_old_names(version):
    """No stored fixture has these two."""
    yarn = {"factor": 4, "original_context": 64, "fast": 32, "slow": 2, "whole": False}
    rotary = {"theta": 9, "scaling": yarn, "channels": 4, "gain": 1.5, "slowdown": 8, "still": 1}
    layer = {"heads": {"queries": 2, "kv": 1, "size": 8}, "mlp_size": 8, "rotary": rotary}
    text = {"hidden_size": 8, "vocab_size": 9, "context": 256, "norm_eps": 0.1}
    stored = {"family": "qwen2", "text": text | {"layers": [{"attention": layer}]}}
    (read,) = read_config(stored, version).text.layers
    scaling = Yarn(4, 64, beta_fast=32, beta_slow=2, truncate=False)
    assert read.rotary == Rotary(
        9, scaling, rotary_dim=4, attention_factor=1.5, factor=8, zero_frequencies=1
    )
