"""Models that differ from the tiny ones in one setting, and other ways to export them."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import transformers

from kvrelay.core.bundle import Bundle
from kvrelay.core.errors import ModelError
from kvrelay.runner import Embedder, Reranker
from tests.support.tiny_encoders import assert_close, words

TEXTS = ["cat", " a b ", words(30), words(400)]
SETTINGS, TOKENIZER = "config_sentence_transformers.json", "tokenizer_config.json"


@pytest.fixture
def copy_of(encoder_of, tmp_path):
    def copy_of(name, file="config.json", **changes):
        folder = shutil.copytree(encoder_of(name), tmp_path / "model")
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
        return folder

    return copy_of


def assert_embeds_alike(folder, bundle):
    from sentence_transformers import SentenceTransformer

    vectors = Embedder(bundle.path, 1).embed(TEXTS, truncate=True).vectors
    assert_close(vectors, SentenceTransformer(str(folder), device="cpu").encode(TEXTS))


def assert_scores_alike(folder, bundle):
    from sentence_transformers import CrossEncoder

    ours, reference = Reranker(bundle.path, 1), CrossEncoder(str(folder), device="cpu")
    for query in " why ", words(30):
        expected = reference.predict([(query, text) for text in TEXTS])
        assert_close(ours.rerank(query, TEXTS).scores, expected)


@pytest.mark.parametrize(
    ("file", "changes"),
    [(TOKENIZER, {"truncation_side": "left"}), ("config.json", {"hidden_act": "gelu_new"})],
)
def test_an_embedders_setting_is_followed(copy_of, exported, file, changes):
    folder = copy_of("bert", file, **changes)
    assert_embeds_alike(folder, exported(folder, "eager"))


def test_a_decoder_that_is_not_causal_attends_both_ways(copy_of, exported):
    folder = copy_of("qwen3", is_causal=False)
    assert_embeds_alike(folder, exported(folder, "eager"))


def test_a_decoder_with_code_of_its_own_is_refused(copy_of, exported):
    with pytest.raises(ModelError, match="code of its own"):
        exported(copy_of("qwen3", auto_map={"AutoModel": "own.Model"}), "eager")


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("bert", "sentence_bert_config.json", {"tokenizer_args": {"model_max_length": 20}}),
        ("roberta", "sentence_roberta_config.json", {"max_seq_length": 24}),
        ("nomic_bert", "sentence_bert_config.json", {"max_seq_length": 300}),
    ],
)
def test_the_length_is_found_wherever_it_is_stated(copy_of, exported, name, file, settings):
    folder = copy_of(name)
    (folder / "sentence_bert_config.json").unlink()
    (folder / file).write_text(json.dumps(settings))
    assert_embeds_alike(folder, exported(folder, "eager"))


def test_an_embedders_adapter_is_merged(encoder_of, exported, tmp_path):
    from peft import LoraConfig
    from sentence_transformers import SentenceTransformer

    model, modules = SentenceTransformer(str(encoder_of("bert")), device="cpu"), ["query", "dense"]
    task = "FEATURE_EXTRACTION"
    model.add_adapter(LoraConfig(task, r=4, init_lora_weights=False, target_modules=modules))
    model.save(str(tmp_path), create_model_card=False)
    assert_embeds_alike(tmp_path, exported(tmp_path, "eager"))


def test_a_rerankers_prompt_goes_before_the_query(copy_of, exported):
    prompts = {"prompts": {"find": "find {it}: "}, "default_prompt_name": "find"}
    folder = copy_of("modernbert_reranker", SETTINGS, **prompts)
    assert_scores_alike(folder, exported(folder, "eager"))


def test_a_chat_template_keeps_its_options_and_its_trimming(copy_of, exported):
    options = {"chat_template": {"add_generation_prompt": True}}
    folder = copy_of("qwen3_reranker", "sentence_bert_config.json", processing_kwargs=options)
    file = folder / "chat_template.jinja"
    template = file.read_text().replace("m.content", "m.content | trim")
    file.write_text(template + "{{ 'so' if add_generation_prompt }}")
    assert_scores_alike(folder, exported(folder, "eager"))
    file.write_text(template.replace("trim", "lower"))
    with pytest.raises(ModelError, match="does not write each text once, as it is"):
        exported(folder.rename(folder.with_name("lowered")), "eager")


def test_each_name_for_a_kind_of_text_finds_its_prompt(copy_of, exported):
    folder = copy_of("bert", SETTINGS, prompts={"search_query": "ask: ", "passage": "tell: "})
    embed = Embedder(exported(folder, "eager").path, 1).embed
    for text, names in {
        "ask: cat": ("query", "search_query"),
        "tell: cat": ("document", "passage", "search_document"),
    }.items():
        for name in names:
            np.testing.assert_array_equal(embed(["cat"], name).vectors, embed([text]).vectors)


def test_heads_of_an_odd_size_are_padded(copy_of, exported):
    folder = copy_of("bert", hidden_size=78, num_attention_heads=3, initializer_range=0.2)
    (folder / "modules.json").unlink()
    transformers.set_seed(0)
    transformers.BertModel(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    assert_embeds_alike(folder, exported(folder, "eager"))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"kernels": "xnnpack"}, {"backend": "exported"}], ids=str)
def test_the_other_runtimes_embed_too(encoder_of, exported, runner_of, options):
    bundle = exported(encoder_of("bert"), **options)
    vectors = Embedder(bundle.path, 1).embed(TEXTS, truncate=True).vectors
    expected = runner_of("bert", "eager").embed(TEXTS, truncate=True).vectors
    assert (vectors * expected).sum(axis=1).min() > 0.999


def test_int4_is_refused(encoder_of, exported):
    with pytest.raises(ModelError, match="embeds or reranks, so --quantization cannot apply"):
        exported(encoder_of("bert"), quantization="int4")


@pytest.mark.slow
def test_calibration_is_the_same_with_other_instructions(encoder_of, exported, tmp_path):
    folder = encoder_of("nomic_bert")
    older = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "kvrelay.cli", "export", folder, "--out", tmp_path / "bundle"]
    subprocess.run(command, env=os.environ | older, check=True, capture_output=True)
    ours, theirs = exported(folder), Bundle.open(tmp_path / "bundle")
    assert (ours.fingerprint, ours.files) == (theirs.fingerprint, theirs.files)
