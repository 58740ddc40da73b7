"""A verified file is not hashed again, and every change to it is still caught."""

import hashlib
import mmap
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
from filelock import FileLock

from kvrelay.core import verified_files
from kvrelay.core.bundle import TABLES, Bundle
from kvrelay.core.errors import BundleError
from kvrelay.core.verified_files import has_digest

pytestmark = pytest.mark.skipif(not verified_files._BOOT_ID.exists(), reason="only on Linux")

DATA = b"weights!" * 512
DIGEST = hashlib.sha256(DATA).hexdigest()


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A file, an empty cache, and a clock by which every file is a minute old."""
    host = SimpleNamespace(file=tmp_path / "weights", cache=tmp_path / "cache", hashes=0)
    host.after_hashing, host.now = lambda: None, lambda: time.time_ns() + 60 * 10**9
    host.file.write_bytes(DATA)
    file_digest = hashlib.file_digest

    def counted(*arguments):
        host.hashes += 1
        digest = file_digest(*arguments)
        host.after_hashing()
        return digest

    monkeypatch.setenv("KVRELAY_CACHE", str(host.cache))
    monkeypatch.setattr(hashlib, "file_digest", counted)
    monkeypatch.setattr(verified_files, "time", SimpleNamespace(time_ns=lambda: host.now()))
    monkeypatch.setattr(verified_files, "_LEAST_BYTES", 1)
    monkeypatch.setattr(verified_files, "_COARSE_NS", 2**63)  # a real time can be round by chance
    next_tick(host.file)
    return host


def next_tick(file):
    """Wait for the file system's clock to move, as it would in the minute that is skipped."""
    probe = file.with_name("probe")
    probe.touch()
    while probe.stat().st_ctime_ns <= file.stat().st_ctime_ns:
        probe.touch()


def hashes_in_two_starts(host):
    before = host.hashes
    assert has_digest(host.file, DIGEST) and has_digest(host.file, DIGEST)
    return host.hashes - before


def rewrite(file, target=None):
    """Other bytes, with the same size and modification time."""
    old, target = file.stat(), target or file
    target.write_bytes(file.read_bytes()[::-1])
    os.utime(target, ns=(old.st_atime_ns, old.st_mtime_ns))
    return target


def swap(file):
    rewrite(file, file.with_name("other")).replace(file)


CHANGES = [rewrite, swap, lambda file: os.truncate(file, 8)]


@pytest.mark.parametrize("change", CHANGES)
def test_a_file_is_hashed_once_until_it_changes(host, change):
    assert hashes_in_two_starts(host) == 1
    change(host.file)
    assert not has_digest(host.file, DIGEST) and not has_digest(host.file, DIGEST)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_what_was_just_hashed_is_caught(host, change):
    host.after_hashing = lambda: host.hashes == 1 and change(host.file)
    assert not has_digest(host.file, DIGEST) and not has_digest(host.file, DIGEST)


def test_a_chmod_during_hashing_is_no_damage(host):
    host.after_hashing = lambda: host.hashes == 1 and host.file.chmod(0o444)
    assert hashes_in_two_starts(host) == 2


def test_a_write_through_an_earlier_mapping_is_caught(host):
    if os.major(host.file.stat().st_dev) == 0:
        pytest.skip("a file system with no disk, such as tmpfs, may never clean a page")
    with host.file.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[0] = DATA[0]
        next_tick(host.file)
        assert has_digest(host.file, DIGEST)
        mapped[0] = 0
    assert not has_digest(host.file, DIGEST)


@pytest.mark.parametrize("age", [0, 10**9 - 1, -(10**12)])
def test_a_file_whose_times_might_hide_a_write_is_not_remembered(host, age):
    host.now = lambda: host.file.stat().st_ctime_ns + age
    assert hashes_in_two_starts(host) == 2


def test_a_file_with_coarse_times_is_not_remembered(host, monkeypatch):
    monkeypatch.setattr(verified_files, "_COARSE_NS", host.file.stat().st_ctime_ns)
    assert hashes_in_two_starts(host) == 2


def test_another_boot_or_host_hashes_again(host, tmp_path, monkeypatch):
    assert hashes_in_two_starts(host) == 1
    monkeypatch.setattr(verified_files, "_BOOT_ID", tmp_path / "boot")
    assert hashes_in_two_starts(host) == 2
    (tmp_path / "boot").write_text("another")
    assert hashes_in_two_starts(host) == 1


def test_a_cache_that_cannot_be_used_only_costs_time(host, monkeypatch):
    host.cache.touch()  # below which not even root can write
    assert hashes_in_two_starts(host) == 2
    monkeypatch.delenv("KVRELAY_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)  # as for a user with no home
    assert hashes_in_two_starts(host) == 2
    assert not has_digest(rewrite(host.file), DIGEST)


def test_damaged_records_are_replaced_and_old_ones_dropped(host):
    assert hashes_in_two_starts(host) == 1
    (records,) = host.cache.glob("verified/??")
    records.write_bytes(b"\xff\0\n" * 100)
    assert hashes_in_two_starts(host) == 1
    assert len(records.read_bytes().split()) == 16


def test_workers_that_start_together_hash_once(host, monkeypatch):
    together, acquire = threading.Barrier(3, timeout=60), FileLock.acquire

    def acquire_together(*arguments):
        together.wait()
        return acquire(*arguments)

    monkeypatch.setattr(FileLock, "acquire", acquire_together)
    with ThreadPoolExecutor(3) as workers:
        assert all(workers.map(has_digest, [host.file] * 3, [DIGEST] * 3))
    assert host.hashes == 1


def test_a_bundle_is_only_read_and_a_changed_manifest_is_caught(bundle_of, host, tmp_path):
    bundle = Bundle.open(shutil.copytree(bundle_of("llama").path, tmp_path / "copy"))
    paths = [bundle.path, *bundle.path.rglob("*")]
    times, host.hashes = [path.stat().st_ctime_ns for path in paths], 0
    bundle.verify()
    bundle.verify()
    assert host.hashes == len(bundle.files)
    assert [path.stat().st_ctime_ns for path in paths] == times

    files = bundle.files | {TABLES: replace(bundle.files[TABLES], sha256=DIGEST)}
    replace(bundle, files=files).write_manifest()
    with pytest.raises(BundleError, match=f"{TABLES} does not match its checksum"):
        Bundle.open(bundle.path).verify()
