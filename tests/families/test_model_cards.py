"""What a family needs and its published files leave out: sampling values, and a BOS."""

import json

import pytest

from kvrelay.core.request import Request
from kvrelay.prompt.prompter import Prompter
from tests.families.variants import copy_with, export
from tests.support.reference import question

CARD = {"temperature": 1.0, "top_k": 20, "top_p": 0.95}
LFM_CARD = {"temperature": 0.3, "min_p": 0.15, "repetition_penalty": 1.05}


@pytest.mark.parametrize(
    ("family", "file", "expected"),
    [
        ("qwen3_5", None, CARD),
        ("qwen3_5", {"_from_model_config": True, "eos_token_id": 2}, CARD),
        ("qwen3_5", {"temperature": 0.5}, {"temperature": 0.5}),
        pytest.param("qwen3_5_moe", None, CARD, marks=pytest.mark.slow),
        pytest.param("lfm2_moe", None, LFM_CARD, marks=pytest.mark.slow),
        ("llama", None, {}),
    ],
)
def test_a_model_that_chooses_no_sampling_has_its_cards(model_of, tmp_path, family, file, expected):
    model = copy_with(model_of(family), tmp_path / "model")
    (model / "generation_config.json").unlink()
    if file:
        (model / "generation_config.json").write_text(json.dumps(file))
    prompter = Prompter.from_bundle(export(model, tmp_path / "out", text_only=True))
    assert prompter.sampling_defaults == expected
    job = prompter.resolve(Request("Hi", unset=frozenset(CARD)))
    assert job.sampling.top_k == expected.get("top_k", 0)


def test_a_raw_prompt_on_gemma_4_has_one_bos_and_so_has_a_chat(model_of, tmp_path):
    """As in the published -it models, its tokenizer adds no BOS and its template writes one."""
    model = copy_with(
        model_of("gemma4"),
        tmp_path / "model",
        {"bos_token": "<|endoftext|>"},
        "tokenizer_config.json",
    )
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"
    (model / "chat_template.jinja").write_text(template)
    prompter = Prompter.from_bundle(export(model, tmp_path / "out"))
    plain = tuple(prompter.tokenizer.encode("Hi", bos=0))
    expected = (prompter.tokenizer.specials["<|endoftext|>"], *plain)
    for prompt in "Hi", "<|endoftext|>Hi", question("Hi"):
        assert prompter.prompt(prompt).token_ids == expected
    assert prompter.prompt(plain).token_ids == plain

    without = export(model, tmp_path / "out", metadata={"get_n_bos": 0})
    assert Prompter.from_bundle(without).prompt("Hi").token_ids == plain
