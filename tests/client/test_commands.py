"""generate, status and chat as processes, against a scripted gateway."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
import threading

import grpc
import pytest

from kvrelay.cli.terminal.chat_loop import CtrlC
from kvrelay.core import limits
from kvrelay.v1 import inference_pb2 as pb

KVRELAY = [sys.executable, "-m", "kvrelay.cli"]


def kvrelay(*arguments, stdin=b"", cwd=None):
    return subprocess.run([*KVRELAY, *arguments], input=stdin, capture_output=True, cwd=cwd)


def turns(request):
    return [
        [part.text or part.image.data for part in message.parts]
        for message in request.chat.messages
    ]


def test_help_loads_nothing_heavy():
    code = "import sys, kvrelay.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"grpc", "torch", "numpy", "fastapi", "tokenizers", "PIL"} & set(loaded)


def test_generate_sends_every_flag(scripted, tmp_path):
    (tmp_path / "a.png").write_bytes(b"picture")
    flags = (
        "--image a.png --detail low --system brief --max-tokens 9 --temperature 0 --seed 0 "
        "--top-k 3 --top-p 0.5 --min-p 0.25 --repetition-penalty 1.5 --presence-penalty 0.5 "
        "--frequency-penalty -1 --logit-bias 7=-100 --stop x --stop y --ignore-eos "
        "--choice yes --choice no --logprobs 2 --json"
    )
    result = kvrelay("generate", "hi", "--target", scripted.address, *flags.split(), cwd=tmp_path)
    assert json.loads(result.stdout)["text"] == "one two"
    (request,) = scripted.requests
    assert turns(request) == [["brief"], [b"picture", "hi"]]
    assert request.chat.messages[1].parts[0].image.detail == pb.IMAGE_DETAIL_LOW
    request.ClearField("chat")
    assert request == pb.GenerateRequest(
        sampling=pb.SamplingParams(
            temperature=0,
            seed=0,
            top_k=3,
            top_p=0.5,
            min_p=0.25,
            repetition_penalty=1.5,
            presence_penalty=0.5,
            frequency_penalty=-1,
            logit_bias={7: -100},
        ),
        max_tokens=9,
        stop=["x", "y"],
        ignore_eos=True,
        logprobs=2,
        constraint=pb.Constraint(choices=pb.Choices(options=["yes", "no"])),
    )


@pytest.mark.parametrize("command", [["generate", "hi"], ["chat"]], ids=lambda words: words[0])
def test_stop_tokens_and_template_variables_are_sent(scripted, command):
    flags = ["--stop-token-id=7", "--stop-token-id=9", '--chat-template-kwargs={"a": 1}']
    kvrelay(*command, *flags, "--min-tokens=2", "--target", scripted.address, stdin=b"hi\n")
    (request,) = scripted.requests
    assert (request.stop_token_ids, request.sampling.min_tokens) == ([7, 9], 2)
    assert json.loads(request.chat.chat_template_kwargs) == {"a": 1}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_bom_and_crlf_are_cleaned_from_input_and_schema(scripted, tmp_path, encoding):
    (tmp_path / "schema.json").write_bytes("{\r\n}".encode(encoding))
    flags = ["--raw", "--json-schema", tmp_path / "schema.json", "--target", scripted.address]
    result = kvrelay("generate", "-", *flags, stdin="é\r\nb".encode(encoding))
    assert (result.stdout, result.stderr) == (b"one two\n", b"")
    assert scripted.requests[0].text == "é\nb"
    assert scripted.requests[0].constraint.json_schema == "{\n}"


def test_a_bom_and_crlf_are_cleaned_from_files_that_the_shell_pasted_in(scripted):
    flags = ["--raw", "--json-schema", "\ufeff{\r\n}\r", "--target", scripted.address]
    assert kvrelay("generate", "\ufeffa\r\nb\r", *flags).stderr == b""
    assert scripted.requests[0].text == "a\nb"
    assert scripted.requests[0].constraint.json_schema == "{\n}"


@pytest.mark.parametrize("arguments", [["generate", "-"], ["chat"]])
def test_a_closed_standard_input_is_one_line(scripted, arguments):
    command = ["sh", "-c", '"$@" <&-', "sh", *KVRELAY, *arguments, "--target", scripted.address]
    result = subprocess.run(command, capture_output=True)
    assert (result.returncode, result.stderr) == (1, b"kvrelay: standard input is closed\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("generate hi", "kvrelay serve"),
        ("status", "kvrelay serve"),
        ("chat", "kvrelay serve"),
        ("generate hi --image missing.png", "missing.png"),
        ("generate hi --image huge.png", f"limit of {limits.MAX_IMAGE_BYTES} bytes"),
        ("generate hi --image huge.png --raw", "--raw"),
        ("generate hi --temperature nan", "temperature"),
        ("generate hi --logprobs 1", "--json"),
        ("generate -", "UTF-8"),
    ],
)
def test_a_failure_is_one_line(dead_address, tmp_path, arguments, named):
    with (tmp_path / "huge.png").open("wb") as huge:
        huge.truncate(10 * limits.MAX_IMAGE_BYTES)
    result = kvrelay(*arguments.split(), "--target", dead_address, stdin=b"\xc3(", cwd=tmp_path)
    (line,) = result.stderr.decode().splitlines()
    assert named in line
    assert (result.returncode, result.stdout) == (1, b"")


def test_an_answer_that_is_cut_short_fails(scripted):
    scripted.ending = grpc.StatusCode.UNAVAILABLE
    result = kvrelay("generate", "hi", "--target", scripted.address)
    assert (result.stdout, result.stderr) == (b"one two\n", b"kvrelay: the cause\n")
    assert result.returncode == 1


def test_status_explains_a_worker_that_is_down_and_mixed_rounding(scripted):
    ready = {"role": pb.WORKER_ROLE_DECODE, "state": pb.WORKER_STATE_READY}
    scripted.workers = [
        pb.WorkerInfo(address="a:1", state=pb.WORKER_STATE_DOWN, reason="[bold]other weights"),
        pb.WorkerInfo(name="d0", address="b:1", pid=7, numerics="avx2", **ready),
        pb.WorkerInfo(name="d1", address="c:1", pid=8, numerics="neon", **ready),
        pb.WorkerInfo(name="d2", address="d:1", self_test_failure="other bits", **ready),
    ]
    lines = kvrelay("status", "--target", scripted.address).stdout.decode().splitlines()
    assert lines[4].split() == ["decode", "d0", "b:1", "7", "ready", "0", "0", "0/0"]
    assert {"a:1 is down: [bold]other weights", "  d1: neon"} <= set(lines)
    (failed,) = (line for line in lines if "self-test" in line)
    assert failed.startswith("d2 failed") and failed.endswith(": other bits")


def test_chat_keeps_history_and_attaches_an_image_once(scripted, tmp_path):
    (tmp_path / "my cat.png").write_bytes(b"cat")
    script = b"/image 'my cat.png'\nfirst\nwrong\n/undo\n//second\n/clear\nthird\n"
    result = kvrelay("chat", "--target", scripted.address, stdin=script, cwd=tmp_path)
    assert result.stdout == b"one two\n" * 4
    assert turns(scripted.requests[2]) == [[b"cat", "first"], ["one two"], ["/second"]]
    assert turns(scripted.requests[3]) == [["third"]]


def test_ctrl_c_stops_the_answer_and_not_the_chat(scripted):
    scripted.texts, scripted.ending = ["\x1b[2Jone"], "hang"
    ours, theirs = pty.openpty()
    terminal = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    # A shell that starts the tests in the background has them ignore SIGINT.
    start = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "import kvrelay.cli.__main__"
    )
    command = [sys.executable, "-c", start, "chat", "--target", scripted.address]
    chat = subprocess.Popen(command, **terminal)

    def type_and_expect(typed, *expected):
        os.write(ours, typed)
        screen = b""
        while not all(each in screen for each in expected):
            assert select.select([ours], [], [], 60)[0], screen
            screen += os.read(ours, 4096)

    try:
        type_and_expect(b"", b"> ")
        type_and_expect(b"/image missing.png\n", b"cannot read image", b"> ")
        type_and_expect(b"first\n", rb"\x1b[2Jone")
        chat.send_signal(signal.SIGINT)
        type_and_expect(b"", b"Stopped.", b"> ")
        assert scripted.ended.wait(30)
        scripted.texts, scripted.ending = ["done"], "summary"
        type_and_expect(b"second\n", b"done", b"> ")
        os.write(ours, b"/exit\n")
        assert chat.wait(60) == 0
    finally:
        chat.kill()
        os.close(ours)
        os.close(theirs)
    assert turns(scripted.requests[1]) == [["first"], ["\x1b[2Jone"], ["second"]]


def test_ctrl_c_is_not_raised_into_the_code_that_it_interrupts():
    outer, acted = signal.signal(signal.SIGINT, signal.default_int_handler), threading.Event()
    try:
        with CtrlC() as ctrl_c:
            signal.raise_signal(signal.SIGINT)
            ctrl_c.calls(acted.set)
            assert acted.wait(30) and ctrl_c.pressed
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, outer)
