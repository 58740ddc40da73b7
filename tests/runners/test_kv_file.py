"""Saving a runner's KV, continuing from it, and refusing a file that is not right."""

import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from kvrelay.core.errors import DamagedKVError, InvalidRequestError, MismatchError
from kvrelay.runner import GenerationConfig, TextLLMRunner, kv_file
from tests.runners.cases import BACKENDS, PROMPT, chosen_logprobs, greedy, watch_passes
from tests.support.reference import noise_image

SAMPLED = GenerationConfig(max_new_tokens=8, seed=3, ignore_eos=True, logprobs=0)


def inputs_for(family):
    text = list(range(10, 80))
    return [text] if family == "llama" else ["See", noise_image(1), text, noise_image(2), "now"]


def rewrite(path, metadata=(), seal=True, **changes):
    """Change a file. With `seal`, its checksum is made to fit."""
    with safe_open(path, "numpy") as file:
        fields = file.metadata() | dict(metadata)
    tensors = load_file(path)
    tensors |= {name: change(tensors[name]) for name, change in changes.items()}
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    if seal:
        fields["sha256"] = kv_file.checksum(fields, tensors)
    save_file(tensors, path, fields)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ["llama", "smolvlm", "llava", "mllama"])
def test_another_runner_continues_with_no_prefill(runner_of, family, backend, path, monkeypatch):
    saver, loader = runner_of(family, backend), runner_of(family, backend, chunk_size=64)
    start = saver.prefill(inputs_for(family))
    saver.save_kv(path)
    expected = saver.generate(config=SAMPLED)

    loader.generate(PROMPT, greedy())
    assert loader.load_kv(path) == start
    passes = watch_passes(monkeypatch, loader)
    answer = loader.generate(config=SAMPLED)
    assert (answer.token_ids, answer.logprobs) == (expected.token_ids, expected.logprobs)
    assert passes == [(start + step, 1) for step in range(7)]
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.slow
def test_another_process_continues_an_answer(runner_of, bundle_of, path):
    runner = runner_of("mllama", "executorch")
    runner.generate(inputs_for("mllama"), greedy())
    runner.save_kv(path)
    script = (
        "import sys; from kvrelay.runner import GenerationConfig, MultimodalRunner\n"
        "runner = MultimodalRunner(sys.argv[1], threads=1); runner.load_kv(sys.argv[2])\n"
        "config = GenerationConfig(max_new_tokens=8, seed=3, ignore_eos=True)\n"
        "print(list(runner.generate(config=config).token_ids))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, bundle_of("mllama").path, path])
    assert tuple(json.loads(output)) == runner.generate(config=SAMPLED).token_ids


@pytest.mark.slow
def test_a_loaded_conversation_takes_another_image(runner_of, path):
    saver, loader = (
        runner_of("mllama", "executorch"),
        runner_of("mllama", "executorch", chunk_size=64),
    )
    saver.prefill(inputs_for("mllama"))
    saver.save_kv(path)
    loader.load_kv(path)
    more = [noise_image(3), "and this"]
    assert loader.generate(more, SAMPLED).logprobs == saver.generate(more, SAMPLED).logprobs


@pytest.mark.parametrize("name", ["kv", "hidden", "cross_kv", "cross_mask"])
def test_each_part_of_the_file_decides_the_answer(runner_of, path, name):
    runner = runner_of("mllama")
    runner.prefill(inputs_for("mllama"))
    runner.save_kv(path)
    expected = chosen_logprobs(runner.generate(config=greedy(logprobs=0)))
    rewrite(path, **{name: np.zeros_like})
    runner.load_kv(path)
    answer = runner.generate(config=greedy(logprobs=0))
    assert chosen_logprobs(answer) != pytest.approx(expected, abs=1e-2)


def flip_last_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


FAULTS = {
    "empty": (lambda p: p.write_bytes(b""), DamagedKVError, "cut short"),
    "cut": (lambda p: p.write_bytes(p.read_bytes()[:-9]), DamagedKVError, "cut short"),
    "text": (lambda p: p.write_text("<html>" * 9), DamagedKVError, "not a KV file"),
    "bit": (flip_last_bit, DamagedKVError, "checksum"),
    "header": (lambda p: rewrite(p, {"position": "3"}, seal=False), DamagedKVError, "checksum"),
    "weights": (lambda p: save_file({"w": np.ones(2)}, p), MismatchError, "not a KV file"),
    "newer": (lambda p: rewrite(p, {"format_version": "4"}), MismatchError, "format 4.*upgrade"),
    "position": (lambda p: rewrite(p, {"position": "3"}), DamagedKVError, "3 positions"),
    "short kv": (lambda p: rewrite(p, kv=lambda t: t[:-64]), DamagedKVError, "kv has"),
    "no cross": (lambda p: rewrite(p, cross_kv=lambda t: t[:0]), DamagedKVError, "cross_kv has 0"),
    "no mask": (lambda p: rewrite(p, cross_mask=lambda t: None), DamagedKVError, "lacks 'cross_m"),
    "ids": (lambda p: rewrite(p, token_ids=lambda t: t + 9999), DamagedKVError, "token id"),
    "images": (lambda p: rewrite(p, {"images": "[1]"}), DamagedKVError, "damaged"),
    "missing": (lambda p: p.unlink(), FileNotFoundError, "state.safetensors"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_refused_by_cause_and_changes_nothing(runner_of, path, fault):
    runner, (spoil, error, cause) = runner_of("mllama"), FAULTS[fault]
    expected = runner.generate(PROMPT, greedy()).token_ids
    runner.prefill([noise_image(1)])
    runner.save_kv(path)
    runner.reset()
    runner.prefill(PROMPT)
    spoil(path)
    with pytest.raises(error, match=cause):
        runner.load_kv(path)
    assert runner.generate(config=greedy()).token_ids == expected


def test_a_file_from_other_weights_or_another_backend_is_refused(runner_of, bundle_of, path):
    runner = runner_of("llama", "executorch")
    runner.prefill(PROMPT)
    runner.save_kv(path)
    with pytest.raises(MismatchError, match="differs in weights"):
        TextLLMRunner(bundle_of("llama", seed=1).path, threads=1).load_kv(path)
    with pytest.raises(MismatchError, match="backend"):
        runner_of("llama", "eager").load_kv(path)


@pytest.mark.parametrize("saved_by", ["int8", "another calibration"])
def test_int4_refuses_a_file_of_any_other_rounding(bundle_of, int4_of, path, saved_by):
    other = bundle_of("llama") if saved_by == "int8" else int4_of("llama", text=1)
    saver = TextLLMRunner(other.path, threads=1)
    saver.prefill(PROMPT)
    saver.save_kv(path)
    with pytest.raises(MismatchError, match="differs in quantization"):
        TextLLMRunner(int4_of("llama").path, threads=1).load_kv(path)


def test_a_save_that_fails_keeps_the_old_file(runner_of, path, monkeypatch):
    runner = runner_of("llama")
    start = runner.prefill(PROMPT)
    runner.save_kv(path)
    runner.prefill(PROMPT)

    def fill_the_disk(tensors, draft, metadata):
        draft.write_bytes(b"half")
        raise OSError("no space left")

    monkeypatch.setattr(kv_file, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        runner.save_kv(path)
    assert runner.load_kv(path) == start
    assert list(path.parent.iterdir()) == [path]


def test_a_runner_with_no_kv_has_nothing_to_save(runner_of, path):
    with pytest.raises(InvalidRequestError, match="position 0"):
        runner_of("llama").save_kv(path)
    with pytest.raises(InvalidRequestError, match="kv_cache=False"):
        runner_of("llama", kv_cache=False).save_kv(path)
