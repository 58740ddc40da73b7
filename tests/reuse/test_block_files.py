"""The disk tier's folder: its format, its limit, and every way in which a file can be wrong."""

import errno
import hashlib
import os
import random
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import xxhash

from kvrelay.kv.block_files import SUBFOLDER, BlockFiles, file_bytes
from tests.families.variants import files_of_at_most

SIZE = 256
FILE = file_bytes(SIZE)


def block_of(key):
    return memoryview(random.Random(key).randbytes(SIZE))


def files_in(folder, count=100, identity="model"):
    return BlockFiles(folder, count * FILE, identity, SIZE)


def save(files, key, used=1000.0, intact=lambda: True):
    files.save(key, block_of(key), used, intact)


def stored(folder):
    return sorted((folder / SUBFOLDER).glob("*.kv*"))


def counts(counter):
    return {result: count for result, count in counter.items() if count}


def test_format_1_is_as_documented_and_private(tmp_path):
    previous = os.umask(0)
    try:
        save(files_in(tmp_path), b"a")
    finally:
        os.umask(previous)

    (path,) = stored(tmp_path)
    name = hashlib.sha256(hashlib.sha256(b"1 256 model").digest() + b"a").digest()
    header = b"kvrelayB\1\0\0\0" + name + xxhash.xxh3_128_digest(block_of(b"a"))
    assert (path.name, path.read_bytes()) == (f"{name.hex()}.kv", header + block_of(b"a"))
    modes = {stat.S_IMODE(each.stat().st_mode) for each in path.parent.iterdir()}
    assert (modes, stat.S_IMODE(path.parent.stat().st_mode)) == ({0o600}, 0o700)
    assert files_in(tmp_path).read(b"a") == block_of(b"a")
    assert files_in(tmp_path, identity="other").read(b"a") is None


def test_no_flipped_or_missing_byte_gets_through(tmp_path):
    files = files_in(tmp_path)
    save(files, b"a")
    (path,) = stored(tmp_path)
    good = path.read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(FILE)]

    for data in *flipped, *(good[:length] for length in range(FILE)), good + b"\0":
        path.write_bytes(data)
        assert files.read(b"a") is None and not path.exists()

    assert counts(files.reads) == {"foreign": 44, "damaged": 2 * FILE + 1 - 44}
    save(files, b"a")
    assert files.read(b"a") == block_of(b"a")


@pytest.mark.parametrize(
    ("make", "result"),
    [
        (lambda path, other: shutil.copy(other, path), "foreign"),
        (lambda path, _: os.mkfifo(path), "damaged"),
        (lambda path, _: path.mkdir(), "failed"),
    ],
    ids=["another block", "a pipe", "a folder"],
)
def test_something_else_under_a_block_s_name_is_a_miss(tmp_path, make, result):
    files = files_in(tmp_path)
    save(files, b"a")
    (path,) = stored(tmp_path)
    path.unlink()
    save(files, b"b")
    make(path, *stored(tmp_path))

    assert files.read(b"a") is None and counts(files.reads) == {result: 1}


def test_the_least_recently_used_go_first_and_nothing_else_in_the_folder(tmp_path):
    (tmp_path / "mine.kv").write_bytes(bytes(20 * FILE))
    files, keys = files_in(tmp_path, 10), [bytes([number]) for number in range(11)]
    for number, key in enumerate(keys[:10]):
        save(files, key, used=1000 + number)
    save(files, keys[0], used=2000)

    save(files, keys[10], used=2001)

    assert [key for key in keys if not files.count([key])] == keys[1:3]
    assert (files.budget.evictions, files.budget.size) == (2, 9 * FILE)
    assert (tmp_path / "mine.kv").exists()


def test_workers_that_share_a_folder_share_its_limit(tmp_path):
    def work(seed):
        files, rng = files_in(tmp_path, 12), random.Random(seed)
        for step in range(150):
            save(files, key := bytes([rng.randrange(40)]), used=step)
            assert files.read(key) in (None, block_of(key))
            if step % 50 == 0:
                (tmp_path / SUBFOLDER / "size").write_bytes(bytes(16))
            with files.budget._locked():
                assert len(stored(tmp_path)) <= 12
        return files

    with ThreadPoolExecutor(3) as pool:
        workers = list(pool.map(work, range(3)))

    assert all(files.reads["hit"] and files.budget.evictions for files in workers)
    assert not any(files.reads["damaged"] or files.reads["foreign"] for files in workers)


def test_a_block_that_is_reused_while_it_is_written_is_not_kept(tmp_path):
    files = files_in(tmp_path)
    save(files, b"a", intact=iter([True, False]).__next__)
    assert (stored(tmp_path), counts(files.writes)) == ([], {"dropped": 1})


def test_a_full_disk_and_a_removed_folder_pass(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    files = files_in(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "truncate", full)
        save(files, b"a"), save(files, b"b")
    assert (stored(tmp_path), caplog.text.count("No space left")) == ([], 1)

    shutil.rmtree(tmp_path)
    save(files, b"a")
    assert files.read(b"a") == block_of(b"a") and counts(files.writes) == {"full": 2, "written": 1}


def test_the_size_is_that_of_the_files_whatever_became_of_each_write(tmp_path):
    files, other = files_in(tmp_path), files_in(tmp_path)

    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    def race():
        save(other, b"raced")
        return True

    save(files, b"damaged")
    stored(tmp_path)[0].write_bytes(bytes(FILE))
    assert files.read(b"damaged") is None and files.budget.size == 0
    save(files, b"kept")
    save(files, b"dropped", intact=iter([True, False]).__next__)
    save(files, b"failed", intact=(step() for step in (lambda: True, fail)).__next__)
    with files_of_at_most(FILE - 1):
        save(files, b"too large")
    assert files.budget.size == FILE
    save(files, b"raced", intact=race)
    assert counts(files.writes) == {"written": 3, "dropped": 1, "full": 2}
    assert files.budget.size == sum(path.stat().st_size for path in stored(tmp_path)) == 2 * FILE
