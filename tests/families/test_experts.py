"""Mixtures of experts: their routers' ties, their checkpoints' layouts, and adapters on them."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.logits import prompt_logits
from kvrelay.core.errors import ModelError
from kvrelay.core.job import Prompt
from kvrelay.engine.engine import Engine
from kvrelay.export.source import open_source
from kvrelay.hub.options import ExportOptions
from kvrelay.hub.served_adapters import resolve_adapter
from kvrelay.models.checkpoints.checkpoint import SafetensorsFile
from kvrelay.models.pieces import Piece
from tests.families.adapters import CONFIG, WEIGHTS, tuned_kl, write_adapter
from tests.families.variants import IDS, MOST_KL, REROUTED, change_json, copy_with, export, text_kl
from tests.support.reference import load_reference, mean_kl, reference_logits
from tests.support.tiny_decoders import (
    EXPERTS,
    QWEN3_VL,
    ROUTED,
    SHARED_EXPERT,
    build_decoder,
)
from tests.support.tiny_experts import NEAR_TWINS, TWINS, routers
from tests.support.tiny_models import write_decoder
from tests.support.tiny_tokenizers import VOCAB_SIZE

pytestmark = pytest.mark.slow

EXACT = MOST_KL["eager"]
FILE = "model.safetensors"
PER_LAYER = {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCAB_SIZE}
RELATIVES = {
    "granite-shared": (
        "granitemoeshared",
        ROUTED["granite_moe"][1] | {"shared_intermediate_size": 96},
    ),
    "qwen2_moe": ("qwen2_moe", EXPERTS | SHARED_EXPERT | {"rope_theta": 1e7}),
    "qwen3_moe-sparse": ("qwen3_moe", EXPERTS | {"decoder_sparse_step": 2}),
    "qwen3_5_moe-text": ("qwen3_5_moe_text", ROUTED["qwen3_5_moe"][1]),
    "gemma4-per-layer": ("gemma4_text", ROUTED["gemma4_moe"][1] | PER_LAYER),
}


def with_tensors(model, folder, change):
    shutil.copytree(model, folder)
    tensors = change(load_file(folder / FILE))
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, folder / FILE)
    return folder


def pieces_of(model):
    parts = open_source(str(model), ExportOptions(text_only=True)).parts()
    return {name: part for name, part in parts if isinstance(part, Piece)}


def assert_read_alike(model, other):
    def tensors(folder):
        return {
            name: piece.tensors() | dict(piece.expert_tensors())
            for name, piece in pieces_of(folder).items()
        }

    torch.testing.assert_close(tensors(model), tensors(other), rtol=0, atol=0)


@pytest.mark.parametrize("name", RELATIVES)
def test_other_settings_of_a_family_match_transformers(tmp_path, name):
    model = write_decoder(build_decoder(*RELATIVES[name]), tmp_path / "model")
    assert text_kl(export(model, tmp_path / "eager"), model, spared=REROUTED) < EXACT
    assert text_kl(export(model, tmp_path / "int8", "executorch"), model) < MOST_KL["executorch"]


@pytest.mark.parametrize("family", ROUTED)
def test_the_planted_ties_decide_for_many_tokens(model_of, family):
    """So the comparisons with transformers would notice a tie that went to the higher expert."""
    reference, choices = load_reference(model_of(family)), []
    for router in routers(reference):
        router.register_forward_hook(
            lambda _, __, results: choices.extend(it for it in results if it.dtype is torch.long)
        )
    reference_logits(reference, IDS)
    chosen = torch.zeros(len(choices) * len(IDS), 8).scatter(1, torch.cat(choices), 1)
    low, high = chosen[:, TWINS].T
    assert (low >= high).all() and (low > high).float().mean() > 0.03
    first, second = chosen[:, NEAR_TWINS].T
    assert (first != second).float().mean() > 0.03


@pytest.mark.parametrize("family", ROUTED)
def test_the_names_that_transformers_holds_read_as_those_that_it_saves(model_of, tmp_path, family):
    """A trainer that saves a state dict writes stacked experts, whatever was published."""
    model = model_of(family)
    held = with_tensors(model, tmp_path / "held", lambda _: load_reference(model).state_dict())
    assert_read_alike(model, held)


@pytest.mark.parametrize(
    ("family", "published"),
    [
        ("granite_moe", "model.layers.0.block_sparse_moe.input_linear.weight"),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.7.w3.weight"),
        ("qwen3_moe", "model.layers.0.mlp.experts.7.up_proj.weight"),
        ("lfm2_moe", "model.layers.1.feed_forward.experts.7.w3.weight"),
    ],
)
def test_the_tiny_models_have_the_published_names(model_of, family, published):
    assert published in SafetensorsFile(model_of(family) / FILE).names


def test_stacked_experts_read_as_those_that_a_quantizer_has_split(model_of, tmp_path):
    def split(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            module, _, kind = name.rpartition(".")
            kinds = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
            for number, matrix in enumerate(tensors.pop(name)):
                for own, part in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                    tensors[f"{module}.{number}.{own}.weight"] = part
        return tensors

    model = model_of("gemma4_moe")
    assert_read_alike(model, with_tensors(model, tmp_path / "split", split))


@pytest.mark.parametrize("size", [32, 64, 96], ids=["square-gate-up", "square-down", "neither"])
def test_stacked_experts_read_alike_in_either_orientation(tmp_path, size):
    """Qwen3-VL is published as [experts, inputs, outputs]."""
    fields = QWEN3_VL | EXPERTS | {"moe_intermediate_size": size}
    parts = build_decoder("qwen3_vl_moe", fields)
    model, held = write_decoder(parts, tmp_path / "model"), parts[0].state_dict()
    turned = {name: each.mT if ".experts." in name else each for name, each in held.items()}
    for name, tensors in ("held", held), ("turned", turned):
        assert_read_alike(model, with_tensors(model, tmp_path / name, lambda _, it=tensors: it))


def test_only_the_expert_that_is_asked_for_is_read(model_of, monkeypatch):
    sizes, read = {}, SafetensorsFile.read

    def noted(file, name, rows):
        sizes[name] = len(tensor := read(file, name, rows))
        return tensor

    monkeypatch.setattr(SafetensorsFile, "read", noted)
    pieces = pieces_of(model_of("gpt_oss"))
    assert not any(".experts." in name for name in sizes)
    sizes.clear()
    pieces["text.1.out"].experts.read(5)
    assert [*sizes.values()] == [1] * 4  # two matrices and their biases


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt_oss", {"swiglu_limit": 7.0}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("lfm2_moe", {"norm_topk_prob": False}),
        ("lfm2_moe", {"use_expert_bias": False}),
        ("lfm2_moe", {"routed_scaling_factor": 1.0}),
        ("mixtral", {"num_experts_per_tok": 1}),
        ("mixtral", {"num_experts_per_tok": 8}),
    ],
    ids=str,
)
def test_a_setting_is_followed_and_is_part_of_the_fingerprint(
    model_of, bundle_of, tmp_path, family, changes
):
    model = copy_with(model_of(family), tmp_path / "model", changes)
    bundle = export(model, tmp_path / "out")
    assert text_kl(bundle, model) < EXACT < text_kl(bundle, model_of(family)) / 10
    assert bundle.fingerprint.weights != bundle_of(family, "eager").fingerprint.weights


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha=1.0"),
        ("gpt_oss", {"intermediate_size": 32}, "gate_up_proj has shape"),
        ("mixtral", {"num_experts_per_tok": 9}, "a token chooses 9 experts"),
        ("mixtral", {"num_local_experts": 4}, r"gate\.weight has shape \(8, 64\)"),
        ("mixtral", {"intermediate_size": 32}, r"experts\.0\.w1\.weight has shape"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ("qwen3_moe", {"mlp_only_layers": []}, r"no tensor named .*1\.mlp\.gate\.weight"),
        ("granite4", {"num_local_experts": 8}, "num_local_experts=8"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(model_of, tmp_path, family, changes, cause):
    with pytest.raises(ModelError, match=cause):
        export(copy_with(model_of(family), tmp_path / "model", changes), tmp_path / "out")


@pytest.mark.parametrize("options", [{"backend": "exported"}, {"kernels": "xnnpack"}], ids=str)
def test_a_traced_program_is_refused(model_of, tmp_path, options):
    with pytest.raises(ModelError, match="a traced program cannot follow"):
        export(model_of("gpt_oss"), tmp_path / "out", **{"backend": "executorch"} | options)


@pytest.mark.parametrize(
    ("family", "lost", "cause"),
    [
        ("mixtral", r"2\..*experts\.7\.w2", r"no tensor named .*experts\.7\.w2"),
        ("mixtral", r"1\..*experts", r"gives model\.layers\.1\.block_sparse_moe experts, but"),
        ("gpt_oss", r"sinks", "no tensor named .*sinks"),
        ("gpt_oss", r"down_proj_bias", "no tensor named .*down_proj_bias"),
    ],
)
def test_a_missing_tensor_is_named(model_of, tmp_path, family, lost, cause):
    def without(tensors):
        return {name: each for name, each in tensors.items() if not re.search(lost, name)}

    with pytest.raises(ModelError, match=cause):
        export(with_tensors(model_of(family), tmp_path / "model", without), tmp_path / "out")


@pytest.mark.parametrize("family", ROUTED)
def test_an_adapter_of_attention_is_merged(model_of, tmp_path, family):
    """tests/adapters/test_accuracy.py runs such adapters beside their base."""
    targets = r"(?!.*vis).*self_attn\.[qkvo]_proj"
    tuned = write_adapter(model_of(family), tmp_path / "adapter", target_modules=targets)
    assert tuned_kl(export(tmp_path / "adapter", tmp_path / "out"), tuned) < EXACT


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt_oss", {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}),
        ("qwen3_moe", {"target_parameters": ["mlp.gate.weight"]}),
        # PEFT turns these into target_parameters by itself.
        ("mixtral", {"target_modules": ["q_proj", "w1", "w2", "w3"]}),
    ],
)
def test_an_adapter_of_stacked_parameters_is_refused(
    model_of, bundle_of, tmp_path, family, options
):
    folder = tmp_path / "adapter"
    write_adapter(model_of(family), folder, **{"target_modules": ["q_proj"]} | options)
    with pytest.raises(ModelError, match=r"target_parameters.*merge_and_unload"):
        export(folder, tmp_path / "out")
    with pytest.raises(ModelError, match=r"target_parameters.*merge_and_unload"):
        resolve_adapter("tuned", str(folder), bundle_of(family, "eager"))


@pytest.mark.parametrize(
    ("family", "module"),
    [
        ("mixtral", "model.layers.1.block_sparse_moe.experts.3.w1"),
        ("mixtral", "model.layers.1.block_sparse_moe.gate"),
        ("qwen3_moe", "model.layers.0.mlp.experts.3.down_proj"),
        ("gemma4_moe", "model.layers.0.router.proj"),
        ("qwen3_5_moe", "model.language_model.layers.0.mlp.shared_expert_gate"),
    ],
)
def test_an_adapter_of_an_expert_or_a_router_is_merged_and_never_dropped(
    model_of, bundle_of, tmp_path, family, module
):
    """As PEFT wrote them under transformers 4, in which each of these was a linear layer."""
    base, folder, name = model_of(family), tmp_path / "adapter", f"{module}.weight"
    write_adapter(base, folder, target_modules=["q_proj"], lora_alpha=8)
    change_json(folder / CONFIG, {"target_modules": [module]})
    outputs, inputs = SafetensorsFile(base / FILE).shape(name)
    down, up = 0.2 * torch.randn(4, inputs), 0.2 * torch.randn(outputs, 4)
    factors = {"A": down, "B": up}.items()
    save_file(
        {f"base_model.model.{module}.lora_{k}.weight": v for k, v in factors}, folder / WEIGHTS
    )
    merged = with_tensors(
        base, tmp_path / "merged", lambda it: it | {name: it[name] + 2 * up @ down}
    )

    logits = prompt_logits(Engine.load(export(folder, tmp_path / "out")), Prompt(IDS))
    error, moved = (
        mean_kl(reference_logits(load_reference(m), IDS), logits) for m in (merged, base)
    )
    assert error < EXACT < moved / 10
    with pytest.raises(ModelError, match="cannot run beside its base; to merge it instead"):
        resolve_adapter("tuned", str(folder), bundle_of(family, "eager"))
