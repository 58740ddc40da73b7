"""The families other than Llama against transformers, in float32 and in each form they come in."""

from dataclasses import replace

import pytest
import transformers as hf

from benchmarks.logits import prompt_logits
from kvrelay.core.errors import InvalidRequestError, ModelError
from kvrelay.core.job import Prompt
from kvrelay.engine.engine import Engine
from kvrelay.prompt.prompter import Prompter
from tests.families.variants import IDS, MOST_KL, ONE_IMAGE, copy_with, export, text_kl
from tests.support.lowering import marking_slow
from tests.support.reference import load_reference, mean_kl, reference_logits
from tests.support.tiny_decoders import (
    DECODERS,
    GEMMA4,
    GLOBAL,
    LFM2,
    LFM3,
    LOCAL,
    MULTIPLIERS,
    QWEN3_5,
    YARN,
    build_decoder,
    decoder_config,
)
from tests.support.tiny_models import write_decoder
from tests.support.tiny_tokenizers import smol_tokenizer

EXACT = MOST_KL["eager"]
RELATIVES = {
    "granite3": ("granite", MULTIPLIERS | {"attention_bias": True}),
    "granite4-unturned": (
        DECODERS["granite4"][0],
        DECODERS["granite4"][1] | {"position_embedding_type": "nope"},
    ),
    "ministral": (
        "ministral",
        {"head_dim": 16, "sliding_window": 30, "layer_types": [LOCAL, GLOBAL, LOCAL]},
    ),
    "qwen2-windowed": (
        "qwen2",
        {
            "use_sliding_window": True,
            "sliding_window": 30,
            "max_window_layers": 1,
            "rope_theta": 1e7,
        },
    ),
    "gemma4-unshared": (
        "gemma4_text",
        GEMMA4 | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0},
    ),
    "lfm2-biased": (
        "lfm2",
        LFM2 | {"conv_bias": True, "block_auto_adjust_ff_dim": False, "conv_L_cache": 2},
    ),
    "lfm3-plain": ("lfm3", LFM3 | {"use_attention_gate": False, "use_sandwich_norm": False}),
    "qwen3_5-text": (
        "qwen3_5_text",
        QWEN3_5 | {"linear_num_key_heads": 4, "attention_bias": True, "tie_word_embeddings": True},
    ),
    "llama-yarn-biased": (
        "llama",
        {"attention_bias": True, "rope_parameters": YARN | {"rope_theta": 1e7, "truncate": False}},
    ),
}
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
THREE_PARTS = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [2, 3, 3]}
}
WITH_TOWERS = {
    "gemma3": (DECODERS["gemma3"], TOWER | {"image_size": 32, "patch_size": 2}),
    "gemma4": (
        DECODERS["gemma4"],
        TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 8},
    ),
    "gemma4_unified": (DECODERS["gemma4_unified"], {"mm_embed_dim": 32, "output_proj_dims": 32}),
    "mistral3": (DECODERS["ministral3"], TOWER | {"model_type": "pixtral", "image_size": 32}),
    "lfm2_vl": (DECODERS["lfm2"], TOWER | {"model_type": "siglip2_vision_model"}),
    "lfm3_vl": (DECODERS["lfm3"], TOWER),
    "qwen2_5_vl": (
        ("qwen2_5_vl_text", THREE_PARTS),
        {
            "depth": 1,
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_heads": 2,
            "out_hidden_size": 64,
        },
    ),
    "qwen2_vl": (
        ("qwen2_vl_text", THREE_PARTS),
        {"depth": 1, "embed_dim": 32, "num_heads": 2, "hidden_size": 64},
    ),
}


@pytest.mark.parametrize("family", marking_slow(DECODERS))
def test_logits_match_transformers_in_any_chunks(model_of, bundle_of, family):
    expected = reference_logits(load_reference(model_of(family)), IDS)
    engine = Engine.load(bundle_of(family, "eager"))
    assert mean_kl(expected, prompt_logits(engine, Prompt(IDS), chunk_size=37)) < EXACT


@pytest.mark.parametrize("name", RELATIVES)
def test_other_settings_of_a_family_match_too(tmp_path, name):
    model = write_decoder(build_decoder(*RELATIVES[name]), tmp_path / "model")
    assert text_kl(export(model, tmp_path / "out"), model) < EXACT


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {"key_bias": False}),  # float16 KV alone would lose the keys
        ("mistral", {"window": 71}),
        ("ministral3", {"query_growth": None}),
        ("phi3", {"window": None}),
        ("gemma4", {"value_norm": False}),
        ("gpt_oss", {"sinks": False}),
    ],
)
def test_the_comparison_would_notice_a_missing_feature(model_of, bundle_of, family, changes):
    bundle = bundle_of(family, "eager")
    layers = tuple(replace(layer, **changes) for layer in bundle.config.text.layers)
    config = replace(bundle.config, text=replace(bundle.config.text, layers=layers))
    assert text_kl(replace(bundle, config=config), model_of(family)) > 10 * EXACT


def test_long_rope_takes_its_short_factors_if_the_exported_context_is_the_original(
    model_of, tmp_path
):
    short = export(model_of("phi3"), tmp_path / "out", max_seq_length=64)
    assert text_kl(short, model_of("phi3"), IDS[:60]) < EXACT


@pytest.mark.parametrize("model_type", WITH_TOWERS)
def test_a_checkpoint_with_a_tower_serves_its_text_and_refuses_images(tmp_path, model_type):
    (text, tower), tokenizer = WITH_TOWERS[model_type], smol_tokenizer(vision=False)
    inner = decoder_config(*text, tokenizer)
    config = hf.AutoConfig.for_model(
        model_type,
        text_config=inner.to_dict(),
        vision_config=tower,
        tie_word_embeddings=getattr(inner, "tie_word_embeddings", False),
    )
    whole = hf.AutoModelForImageTextToText.from_config(config)
    model = write_decoder((whole, tokenizer), tmp_path / "model")
    bundle = export(model, tmp_path / "out")
    assert text_kl(bundle, model) < EXACT
    with pytest.raises(InvalidRequestError, match="without its vision tower"):
        Prompter.from_bundle(bundle).prompt(ONE_IMAGE)


@pytest.mark.parametrize("name", [name for name in MULTIPLIERS if name != "tie_word_embeddings"])
def test_a_multiplier_is_part_of_the_fingerprint(model_of, bundle_of, tmp_path, name):
    other = export(copy_with(model_of("granite4"), tmp_path / "model", {name: 3}), tmp_path / "out")
    assert other.fingerprint.weights != bundle_of("granite4", "eager").fingerprint.weights


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("granite4", {"layer_types": ["attention", "mamba", "mamba"]}, "no recurrent layers"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_unified", {"attention_k_eq_v": False}, "no tensor named .*2.self_attn.v_proj"),
        ("gemma4", {"num_kv_shared_layers": 5}, "self-attention layer"),
        ("smollm3", {"mlp_bias": True}, "mlp_bias"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("qwen3", {"attention_bias": True}, "k_proj.bias"),
        ("qwen3", {"head_dim": 16}, "q_proj.weight has shape"),
        ("lfm2", {"layer_types": ["conv"] * 3}, "self-attention layer"),
        ("lfm2", {"conv_L_cache": 1}, "at least 2 positions"),
        ("qwen3_5", {"text_config.linear_value_head_dim": 24}, "linear_value_head_dim"),
        ("qwen3_5", {"text_config.linear_num_value_heads": 3}, "linear_num_value_heads"),
        ("qwen3_5", {"text_config.linear_key_head_dim": 256}, "state is larger than a block"),
        ("qwen3_5", {"text_config.linear_conv_kernel_dim": 3}, "conv1d.weight has shape"),
        ("qwen3_vl", {"vision_config.deepstack_visual_indexes": [0, 7]}, "deepstack"),
        ("qwen2", {"rope_parameters.rope_type": "dynamic"}, "dynamic"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(model_of, tmp_path, family, changes, cause):
    with pytest.raises(ModelError, match=cause):
        export(copy_with(model_of(family), tmp_path / "model", changes), tmp_path / "out")
