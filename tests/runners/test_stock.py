"""Programs from ExecuTorch's own export_llama, against ExecuTorch's own runner."""

import json
import subprocess
import sys

import pytest
import torch

from kvrelay.core.errors import InvalidRequestError, ModelError
from kvrelay.runner import TextLLMRunner
from tests.runners.cases import PROMPT, greedy, kvrelay

pytestmark = pytest.mark.slow

PROMPTS = [PROMPT, " ".join([PROMPT] * 5)]  # the second is longer than one call of cached.pte takes
# In a process of its own, since the binding prints, and may abort.
BINDING = """
import json, sys
from executorch.extension.llm.custom_ops import custom_ops
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

config, texts = GenerationConfig(echo=False, temperature=0, max_new_tokens=24), []
# The binding fails on a prompt longer than one call takes, so that one goes to the other program.
for program, prompt in zip(["cached.pte", "uncached.pte"], sys.argv[2:]):
    pieces = []
    TextLLMRunner(program, "tokenizer.json").generate(prompt, config, pieces.append)
    texts.append("".join(pieces))
json.dump(texts, open(sys.argv[1], "w"))
"""


@pytest.fixture(scope="module")
def expected(stock_programs, tmp_path_factory):
    out = tmp_path_factory.mktemp("binding") / "texts.json"
    subprocess.run([sys.executable, "-c", BINDING, out, *PROMPTS], cwd=stock_programs, check=True)
    texts = json.loads(out.read_text())
    assert all(len(set(text)) > 8 for text in texts)
    return texts


@pytest.mark.parametrize("kv_cache", [None, False])
@pytest.mark.parametrize("name", ["cached.pte", "cached.pt2", "uncached.pte"])
def test_greedy_text_equals_that_of_executorchs_runner(runner_of, expected, name, kv_cache):
    for prompt, text in zip(PROMPTS, expected, strict=True):
        runner = runner_of(name, "stock", kv_cache=kv_cache, chunk_size=128)
        assert runner.generate(prompt, greedy(24)).text == text


def test_a_program_with_static_shapes_is_fed_token_by_token(runner_of, expected):
    assert runner_of("static.pt2", "stock").generate(PROMPT, greedy(24)).text == expected[0]


def test_run_takes_a_stock_program(stock_programs, expected):
    flags = ["--raw", "--temperature=0", "--max-tokens=24", "--threads=1"]
    tokenizer = stock_programs / "tokenizer.json"
    done = kvrelay("run", stock_programs / "cached.pte", PROMPT, "--tokenizer", tokenizer, *flags)
    assert (done.stdout, done.stderr) == (expected[0] + "\n", "")


@pytest.mark.parametrize("name", ["cached.pte", "cached.pt2", "uncached.pte"])
def test_an_answer_ends_with_the_programs_context(runner_of, name):
    runner = runner_of(name, "stock")
    answer = runner.generate([10] * 120, greedy(None))
    assert (len(answer.token_ids), answer.finish_reason) == (8, "length")
    with pytest.raises(InvalidRequestError, match="context of 128"):
        runner.generate("more")


def test_metadata_and_max_seq_length_override_the_programs(new_runner, runner_of):
    first = runner_of("cached.pte", "stock").generate(PROMPT, greedy()).token_ids[0]
    runner = new_runner("cached.pte", "stock", metadata={"get_eos_id": first}, max_seq_length=40)
    assert runner.generate(PROMPT, greedy(ignore_eos=False)).token_ids == (first,)
    assert runner.prompter.context == 40


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("uncached.pte", {"kv_cache": True}, "without a KV cache"),
        ("cached.pte", {"max_seq_length": 129}, "128, not 129"),
        ("cached.pte", {"dtype": "float16"}, "--dtype cannot apply"),
        ("cached.pte", {"backend": "eager"}, "only on the executorch backend"),
        ("missing.pt2", {}, "does not exist"),
    ],
)
def test_what_a_program_cannot_do_is_refused(stock_programs, name, options, cause):
    with pytest.raises(ModelError, match=cause):
        TextLLMRunner(stock_programs / name, threads=1, **options).load()


def test_its_kv_cannot_be_saved(runner_of, tmp_path):
    with pytest.raises(ModelError, match="kvrelay export"):
        runner_of("cached.pte", "stock").save_kv(tmp_path / "state")


@pytest.mark.parametrize("name", ["cached.pte", "cached.pt2"])
def test_half_a_program_is_refused_in_one_line(stock_programs, tmp_path, name):
    data = (stock_programs / name).read_bytes()
    (tmp_path / name).write_bytes(data[: len(data) // 2])
    done = kvrelay("run", tmp_path / name, PROMPT, "--tokenizer", stock_programs / "tokenizer.json")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert line.startswith(f"kvrelay: cannot load {tmp_path / name}")


def test_a_program_that_is_no_language_model_is_refused(tmp_path):
    program = torch.export.export(torch.nn.Linear(3, 2), (torch.ones(4, 3),))
    torch.export.save(program, tmp_path / "linear.pt2")
    with pytest.raises(ModelError, match="not a language model"):
        TextLLMRunner(tmp_path / "linear.pt2", threads=1).load()
