"""Quantized models as users export them: configs, messages, fingerprints and adapters."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.core.errors import ModelError
from kvrelay.export.source import open_source
from kvrelay.hub.options import ExportOptions, ExportWarning
from kvrelay.hub.sources import find_model
from kvrelay.runner import Embedder
from tests.adapters.serving import ALL_LINEAR, served_logits
from tests.families.adapters import IDS, tuned_kl, write_adapter
from tests.families.variants import MOST_KL, change_json, copy_with, export, text_kl
from tests.quantized.libraries import WEIGHTS, rewritten
from tests.quantized.packing import awq_layer, gptq_layer
from tests.support.reference import mean_kl, reference_logits
from tests.support.tiny_encoders import assert_close, words, write_tiny_encoder

pytestmark = pytest.mark.filterwarnings("ignore::kvrelay.hub.options.ExportWarning")

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
INT4 = {"group_0": {"weights": {"num_bits": 4, "group_size": 32}}}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
COMPRESSED |= {"config_groups": INT4}


@pytest.fixture(scope="module")
def gptq(model_of, tmp_path_factory):
    """A GPTQ model, and an unquantized one with the same values."""
    folder, model = tmp_path_factory.mktemp("gptq"), model_of("llama")
    layers = {}

    def quantize(name, weight):
        layers[name] = gptq_layer(name, weight, shuffled=True)
        # AutoGPTQ gave every layer a bias.
        return layers[name][0] | {name.replace(".weight", ".bias"): torch.zeros(len(weight))}

    quantized = rewritten(model, folder / "quantized", GPTQ, quantize)
    return quantized, rewritten(model, folder / "twin", None, lambda it, _: {it: layers[it][1]})


def transforms(*places):
    group = {
        "type": "hadamard",
        "apply": [{"targets": ["Linear"], "location": it} for it in places],
    }
    return {"transform_config": {"config_groups": {"R1": group}}}


def with_config_alone(folder, settings):
    config = {"model_type": "llama", "quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        *(({"quant_method": it}, f"'{it}'") for it in ("bitsandbytes", "modelopt", "auto-round")),
        ({"quant_method": ["awq"]}, r"\['awq'\]"),
        ("awq", "'awq'"),
        ({"quant_method": "awq", "version": "GEMV"}, "'version' .* 'gemv'"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "'backend' .* 'llm-awq'"),
        ({"quant_method": "awq", "zero_point": False}, "'zero_point' .* False"),
        ({"quant_method": "gptq"}, "'bits' .* missing"),
        (GPTQ | {"bits": 5}, "'bits' .* 5"),
        (GPTQ | {"group_size": 0}, "'group_size' .* 0"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'checkpoint_format' .* 'marlin'"),
        (GPTQ | {"rotation": "hadamard"}, "'rotation' .* 'hadamard'"),
        (GPTQ | {"adapter": {"name": "lora", "rank": 8}}, "'adapter' .*'lora'"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "'expert_dtype' .* 'fp4'"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "'inverse'"),
        (COMPRESSED | {"format": "marlin-24"}, "'format' .* 'marlin-24'"),
        (COMPRESSED | {"format": "dense"}, "'format' .* 'dense'"),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-bitmask"}}, "'sparse-bitmask'"),
        (COMPRESSED | transforms("weight_input", "input"), r"transform_config\..* 'input'"),
    ],
)
def test_what_would_not_be_applied_is_refused_before_weights_are_sought(tmp_path, settings, cause):
    with pytest.raises(ModelError, match=f"is quantized already .*{cause}.* unquantized"):
        find_model(with_config_alone(tmp_path, settings), ExportOptions())


@pytest.mark.parametrize(
    "settings",
    [
        COMPRESSED | {"sparsity_config": {}, "transform_config": {}},
        COMPRESSED | {"sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}},
        COMPRESSED | transforms("weight_input", "weight_output"),
        {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}},
        {"quant_method": "awq", "version": "GEMM", "backend": "autoawq"},
    ],
)
def test_what_cannot_change_the_weights_is_accepted(tmp_path, settings):
    (tmp_path / WEIGHTS).touch()
    assert find_model(with_config_alone(tmp_path, settings), ExportOptions()).folder == tmp_path


def test_gptq_gives_the_logits_of_its_values_and_says_once_that_they_become_int8(gptq, tmp_path):
    with pytest.warns(ExportWarning, match=r"\(GPTQ\).* int8.* int4 .* a second time") as said:
        bundle = export(gptq[0], tmp_path / "out", "executorch")
    assert sum(each.category is ExportWarning for each in said) == 1
    assert text_kl(bundle, gptq[1]) < MOST_KL["executorch"]


@pytest.mark.slow
def test_int4_says_that_it_rounds_again(gptq, tmp_path, calibration_of):
    options = {"quantization": "int4", "calibration": calibration_of()}
    with pytest.warns(ExportWarning, match="a second time, and the two errors add up"):
        twice = export(gptq[0], tmp_path / "twice", "executorch", **options)
    once = export(gptq[1], tmp_path / "once", "executorch", **options)
    assert text_kl(twice, gptq[1]) < 1.2 * text_kl(once, gptq[1])


def test_the_fingerprint_covers_what_changes_the_values_and_no_more(gptq, tmp_path):
    def fingerprint(name, value):
        changed = copy_with(gptq[0], tmp_path / value, {f"quantization_config.{name}": value})
        with warnings.catch_warnings(action="error", category=ExportWarning):  # none is rounded
            return export(changed, tmp_path / "out").fingerprint

    first = fingerprint("checkpoint_format", "gptq")
    assert first == fingerprint("dataset", "c4") != fingerprint("checkpoint_format", "gptq_v2")


def assert_reads_as(folder, twin):
    checkpoint = open_source(str(folder), ExportOptions()).checkpoint
    assert all(torch.equal(checkpoint.tensor(n), it) for n, it in load_file(twin / WEIGHTS).items())


@pytest.mark.parametrize("stem", [None, "tuned-4bit"])
def test_autogptqs_own_config_and_file_name_are_enough(gptq, tmp_path, stem):
    folder = copy_with(gptq[0], tmp_path / "model", {"quantization_config": None})
    settings = {"bits": 4, "group_size": 32, "desc_act": True, "model_file_base_name": stem}
    text = json.dumps(settings, indent=2).replace("\n", "\r\n")
    (folder / "quantize_config.json").write_text(text, encoding="utf-8-sig")
    (folder / WEIGHTS).rename(folder / f"{stem or 'gptq_model-4bit-32g'}.safetensors")
    assert_reads_as(folder, gptq[1])


def test_autoawqs_own_config_is_enough(model_of, tmp_path):
    model = model_of("llama")
    folder = rewritten(model, tmp_path / "model", None, lambda *it: awq_layer(*it)[0])
    twin = rewritten(model, tmp_path / "twin", None, lambda n, it: {n: awq_layer(n, it)[1]})
    settings = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    (folder / "quant_config.json").write_text(json.dumps(settings))
    assert_reads_as(folder, twin)


def test_codes_without_a_config_are_not_taken_for_weights(model_of, tmp_path):
    folder = copy_with(model_of("llama"), tmp_path / "model")
    tensors, name = load_file(folder / WEIGHTS), "model.layers.0.self_attn.q_proj.weight"
    save_file(tensors | {name: tensors[name].to(torch.float8_e4m3fn)}, folder / WEIGHTS)
    with pytest.raises(ModelError, match=f"{name} is .* does not say how it is quantized"):
        export(folder, tmp_path / "out")


@pytest.mark.slow
def test_an_adapter_on_a_quantized_base_is_merged_or_served_beside_it(gptq, tmp_path):
    (base, twin), adapter = gptq, tmp_path / "adapter"
    tuned = write_adapter(twin, adapter, **ALL_LINEAR)
    change_json(adapter / "adapter_config.json", {"base_model_name_or_path": str(base)})
    for backend in "eager", "executorch":
        merged = export(adapter, tmp_path / f"merged-{backend}", backend)
        assert tuned_kl(merged, tuned) < MOST_KL[backend]
        beside = served_logits(export(base, tmp_path / backend, backend), adapter)
        assert mean_kl(reference_logits(tuned, IDS), beside) < MOST_KL[backend]
    other = copy_with(base, tmp_path / "v2", {"quantization_config.checkpoint_format": "gptq_v2"})
    on_other = export(adapter, tmp_path / "out", "executorch", base=str(other))
    assert on_other.fingerprint != merged.fingerprint


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "bert"])
def test_an_embedder_may_be_quantized(tmp_path, name):
    from sentence_transformers import SentenceTransformer

    model, texts = write_tiny_encoder(name, tmp_path / "floats"), ["cat", words(30)]
    folder = rewritten(model, tmp_path / "model", GPTQ, lambda *it: gptq_layer(*it)[0])
    twin = rewritten(model, tmp_path / "twin", None, lambda n, it: {n: gptq_layer(n, it)[1]})
    assert any(each.endswith("qweight") for each in load_file(folder / WEIGHTS))
    vectors = Embedder(export(folder, tmp_path / "out").path, 1).embed(texts).vectors
    assert_close(vectors, SentenceTransformer(str(twin), device="cpu").encode(texts))
