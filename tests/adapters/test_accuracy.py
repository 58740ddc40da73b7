"""An adapter beside its base, against PEFT running it unmerged in float32."""

from dataclasses import replace

import pytest
import torch

from benchmarks.logits import prompt_logits
from kvrelay.core.job import Prompt
from kvrelay.hub.served_adapters import resolve_adapter
from kvrelay.prompt.prompter import Prompter
from tests.adapters.serving import ALL_LINEAR, engine_with, served_logits
from tests.families.adapters import IDS, write_adapter
from tests.families.variants import MOST_KL, ONE_IMAGE, REROUTED, export
from tests.support.reference import load_reference, mean_kl, processed, reference_logits
from tests.support.tiny_decoders import DECODERS

USUAL = ("llama", "granite4", "qwen3_5", "gemma4")
ROUTING = ("router.proj", "shared_expert_gate")  # which only a merged adapter can change


def distances(bundle, folder, tuned):
    """The KL from PEFT: of the bundle with the adapter, and of transformers without it."""
    expected = reference_logits(tuned, IDS)
    with tuned.disable_adapter():
        moved = mean_kl(expected, reference_logits(tuned, IDS))
    spared = REROUTED if bundle.config.text.experts and bundle.backend == "eager" else 0
    return mean_kl(expected, served_logits(bundle, folder), spared), moved


@pytest.mark.parametrize(
    "family",
    [*USUAL, *(pytest.param(it, marks=pytest.mark.slow) for it in DECODERS if it not in USUAL)],
)
def test_an_adapter_of_every_linear_layer_gives_the_logits_of_peft(
    model_of, bundle_of, exported, tmp_path, family
):
    targets = ALL_LINEAR["target_modules"]
    if family in ("mixtral", "qwen3_moe"):  # for a pattern, PEFT would take the experts too
        modules = load_reference(model_of(family)).get_decoder().named_modules()
        targets = [name for name, each in modules if isinstance(each, torch.nn.Linear)]
    tuned = write_adapter(model_of(family), tmp_path, target_modules=targets, lora_alpha=4)
    modules = tuned.get_decoder().layers.named_modules()
    layers = [each for name, each in modules if not name.endswith(ROUTING)]
    assert sum(hasattr(each, "lora_A") for each in layers) * 3 == sum(
        isinstance(each, torch.nn.Linear) for each in layers
    )
    quantized = exported(model_of(family), text_only=family.startswith("qwen3_"))
    for bundle in (bundle_of(family, "eager"), quantized):
        error, moved = distances(bundle, tmp_path, tuned)
        assert error < MOST_KL[bundle.backend] and moved > 10 * error


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["k_proj"], "layers_to_transform": [1]},
        {"target_modules": ["q_proj", "v_proj", "up_proj"], "r": 33},
        {
            "use_rslora": True,
            "rank_pattern": {"down_proj": 2, r"^model\.layers\.1\.self_attn\.q_proj": 7},
            "alpha_pattern": {"layers.0.mlp.down_proj": 3},
        },
    ],
)
def test_some_layers_with_ranks_and_scales_of_their_own(model_of, bundle_of, tmp_path, options):
    tuned = write_adapter(model_of("llama"), tmp_path, **options)
    for backend in ("eager", "executorch"):
        error, moved = distances(bundle_of("llama", backend), tmp_path, tuned)
        assert error < MOST_KL[backend] and moved > 3 * error


@pytest.mark.slow
def test_on_int4_it_adds_little_to_the_error_of_its_base(model_of, int4_of, tmp_path):
    tuned, bundle = write_adapter(model_of("llama"), tmp_path, **ALL_LINEAR), int4_of("llama")
    error, moved = distances(bundle, tmp_path, tuned)
    with tuned.disable_adapter():
        expected = reference_logits(tuned, IDS)
    of_base = mean_kl(expected, prompt_logits(engine_with(bundle), Prompt(IDS)))
    assert error < 1.5 * of_base and moved > 3 * error


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("smolvlm", ALL_LINEAR["target_modules"]),
        pytest.param("qwen3_vl", ALL_LINEAR["target_modules"], marks=pytest.mark.slow),
        pytest.param("mllama", r".*language.*self_attn\.._proj", marks=pytest.mark.slow),
    ],
    ids=["smolvlm", "qwen3_vl", "mllama"],
)
def test_an_adapter_of_a_vision_models_text_layers_sees_images(
    model_of, bundle_of, tmp_path, family, targets
):
    tuned = write_adapter(model_of(family), tmp_path, target_modules=targets)
    ids, images = processed(model_of(family), ONE_IMAGE)
    expected, bundle = reference_logits(tuned, ids, **images), bundle_of(family, "eager")
    adapter = resolve_adapter("tuned", str(tmp_path), bundle)
    engine, prompt = engine_with(bundle, adapter), Prompter.from_bundle(bundle).prompt(ONE_IMAGE)
    error = mean_kl(expected, prompt_logits(engine, replace(prompt, adapter=adapter.digest)))
    assert error < MOST_KL["eager"] < mean_kl(expected, prompt_logits(engine, prompt)) / 100


@pytest.mark.slow
def test_a_bundle_of_text_alone_ignores_what_only_images_reach(model_of, tmp_path):
    """Its layers are also numbered anew, without those of cross-attention."""
    targets = ["q_proj", "v_proj", "down_proj"]
    tuned = write_adapter(model_of("mllama"), tmp_path / "adapter", target_modules=targets)
    bundle = export(model_of("mllama"), tmp_path / "out", text_only=True)
    error, moved = distances(bundle, tmp_path / "adapter", tuned)
    assert error < MOST_KL["eager"] < moved / 100
