"""`kvrelay embed` and `status` as processes, against real servers."""

import json
import os
import pty
import subprocess
from contextlib import suppress

import numpy as np
import pytest

from kvrelay.cli.embedding.inputs import read_records
from kvrelay.core.errors import InvalidRequestError
from tests.support.cluster import KVRELAY, PATIENCE

TEXTS = ["the cat sat", "a dog", "one two three"]
LONG = "the cat sat " * 200


@pytest.fixture
def kvrelay(embedder_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KVRELAY_TARGET", embedder_server.address)

    def kvrelay(*arguments, stdin="", **streams):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        command = [*KVRELAY, *map(str, arguments)]
        return subprocess.run(command, input=stdin, text=True, timeout=PATIENCE, **streams)

    return kvrelay


def rows_of(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def vectors_of(result):
    return np.float32([row["embedding"] for row in rows_of(result)]).tolist()


def test_files_and_standard_input_give_the_clients_bits(kvrelay, embedder_cluster, tmp_path):
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbfthe cat sat\r\n\r\na dog")
    (tmp_path / "b.jsonl").write_text(json.dumps({"id": 7, "text": LONG, "other": 1}))
    flags = "--truncate", "--dimensions", 8
    result = kvrelay("embed", "a.txt", "-", "b.jsonl", *flags, stdin="one two three\n")
    expected = embedder_cluster.client.embed([*TEXTS, LONG], truncate=True, dimensions=8)
    assert vectors_of(result) == expected.vectors
    assert [(r.get("id"), r["source"], r["line"], r["truncated"]) for r in rows_of(result)] == [
        (None, "a.txt", 1, False),
        (None, "a.txt", 3, False),
        (None, "-", 1, False),
        (7, "b.jsonl", 1, True),
    ]
    assert (result.returncode, result.stderr) == (0, "Texts embedded: 4. Truncated: 1.\n")


@pytest.mark.parametrize(
    ("line", "fault"),
    [(LONG.encode(), "--truncate"), (b"caf\xe9", "is not UTF-8")],
    ids=["long", "latin"],
)
def test_a_fault_names_its_line_and_loses_none_before_it(kvrelay, tmp_path, line, fault):
    (tmp_path / "a.txt").write_bytes(b"a\n" * 600 + b"\n" + line + b"\na\n")
    result = kvrelay("embed", "a.txt")
    assert [row["line"] for row in rows_of(result)] == list(range(1, 601))
    assert result.stderr.startswith("kvrelay: a.txt, line 602 ")
    assert fault in result.stderr
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)


def test_vectors_come_before_the_input_ends(kvrelay):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*KVRELAY, "embed"], **pipes) as process:
        process.stdin.write(b"a\n" * 600)
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["line"] == 1
        process.stdin.close()
        assert len(process.stdout.readlines()) == 599


def test_a_terminal_shows_progress(kvrelay, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    result = kvrelay("embed", stdin="\n".join(TEXTS), stderr=terminal)
    os.close(terminal)
    shown = b""
    with suppress(OSError):  # how a terminal says that it was closed
        while data := os.read(screen, 4096):
            shown += data
    os.close(screen)
    assert b"3 texts" in shown
    assert len(rows_of(result)) == 3


def test_a_missing_file_and_the_output_are_refused_before_any_work(kvrelay, tmp_path):
    (tmp_path / "a.txt").write_text("a")
    result = kvrelay("embed", "a.txt", "b.txt")
    assert (result.stdout, result.returncode) == ("", 1)
    assert "cannot read b.txt" in result.stderr
    with (tmp_path / "a.txt").open("a") as file:
        assert "both an input and the output" in kvrelay("embed", "a.txt", stdout=file).stderr


@pytest.mark.slow
def test_in_process_gives_the_servers_output(kvrelay, embedder_bundle):
    stdin = "\n".join([*TEXTS, LONG])
    local = kvrelay("embed", "--model", embedder_bundle, "--threads", 1, stdin=stdin)
    assert local.stdout == kvrelay("embed", stdin=stdin).stdout
    assert len(rows_of(local)) == 3
    assert "standard input, line 4 has " in local.stderr


def test_status_says_what_the_model_is_for(kvrelay, reranker_server):
    assert "embeds up to 256 tokens in 64 dimensions" in kvrelay("status").stdout
    assert "reranks" in kvrelay("status", "--target", reranker_server.address).stdout


@pytest.mark.parametrize(
    ("data", "whole", "texts"),
    [
        (b"\xef\xbb\xbfa\r\n \r\n\xef\xbb\xbfb\rc", False, ["a", "b", "c"]),
        (b"\xef\xbb\xbfa\r\n\r\nb\r\n", True, ["a\n\nb"]),
        ("a\u2028b\fc".encode(), False, ["a\u2028b\fc"]),
        (b"", False, []),
    ],
)
def test_files_as_editors_save_them(tmp_path, data, whole, texts):
    (tmp_path / "a").write_bytes(data)
    records = read_records([str(tmp_path / "a")], jsonl=False, whole_files=whole)
    assert [record.text for record in records] == texts


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (b'{"text": "a"}\n{"text": ', "line 2 is not JSON"),
        (b'{"body": "a"}', 'line 1 must be a JSON object with a string in "text"'),
        ('{"text": "a"}'.encode("utf-16-le"), "line 1 is not UTF-8"),
    ],
)
def test_a_bad_line_is_named(tmp_path, data, fault):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(InvalidRequestError, match=fault):
        list(read_records([str(tmp_path / "a")], jsonl=True, whole_files=False))
