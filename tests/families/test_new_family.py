"""A family is one file. Dropped among the others, it exports and runs with no other change."""

import json
import sys
from dataclasses import replace

import pytest
import transformers

from kvrelay.core.bundle import MANIFEST, Bundle
from kvrelay.core.errors import BundleError, ModelError
from kvrelay.core.layers import Heads
from kvrelay.models import families
from tests.families.variants import MOST_KL, copy_with, export, text_kl

# A Llama with no rotary positions in some layers, which transformers runs as SmolLM3. Its folder
# is searched first, so it is found before kvrelay's own family for that.
FAMILY_FILE = """
from dataclasses import replace

from kvrelay.models.families import llama
from kvrelay.models.family import Family


def read_text(source):
    plain = llama.read_text(source)
    pairs = zip(plain.layers, source["no_rope_layers"], strict=True)
    layers = tuple(layer if turns else replace(layer, rotary=None) for layer, turns in pairs)
    return replace(plain, layers=layers)


FAMILY = Family("sparse-rotary", ("smollm3",), read_text, llama.FAMILY.weights)
"""


@pytest.fixture
def model_with(model_of, tmp_path, monkeypatch):
    """The tiny three-layer Llama, with rotary positions in the layers that are marked."""
    (tmp_path / "sparse_rotary.py").write_text(FAMILY_FILE)
    monkeypatch.setattr(families, "__path__", [str(tmp_path), *families.__path__])

    def model_with(*marks):
        changes = {"model_type": "smollm3", "no_rope_layers": marks, "pad_token_id": None}
        changes["architectures"] = [transformers.SmolLM3ForCausalLM.__name__]
        return copy_with(model_of("llama3"), tmp_path / "".join(map(str, marks)), changes)

    yield model_with
    sys.modules.pop(f"{families.__name__}.sparse_rotary", None)


@pytest.mark.parametrize("backend", ["eager", "executorch"])
@pytest.mark.parametrize("marks", [(1, 0, 1), (0, 1, 1)])
def test_each_layer_runs_as_it_is_described(model_with, model_of, tmp_path, marks, backend):
    model = model_with(*marks)
    bundle = export(model, tmp_path / "out", backend)
    assert bundle.config.family == "sparse-rotary"
    assert tuple(layer.rotary is not None for layer in bundle.config.text.layers) == marks
    assert text_kl(bundle, model) < MOST_KL[backend] < text_kl(bundle, model_of("llama3"))


def test_each_layer_counts_in_the_fingerprint(model_with, tmp_path):
    choices = (1, 1, 1), (1, 0, 1), (1, 1, 0)
    bundles = [export(model_with(*each), tmp_path / f"out{each}") for each in choices]
    assert len({bundle.fingerprint.weights for bundle in bundles}) == 3


def test_a_manifest_stores_no_default_and_refuses_an_unknown_field(
    model_with, tmp_path, monkeypatch
):
    bundle = export(model_with(1, 0, 1), tmp_path / "out")
    config = json.loads((bundle.path / MANIFEST).read_text())["config"]
    heads = {"queries": 4, "kv": 2, "size": 16}
    layers = config["text"]["layers"]
    assert layers[1] == {"attention": {"heads": heads, "mlp_size": 128, "rotary": None}}
    assert config.keys() == {"family", "text"}

    layers[1]["attention"]["sinks"] = 8
    monkeypatch.setattr("kvrelay.core.bundle.write_config", lambda _: config)
    bundle.write_manifest()
    with pytest.raises(BundleError, match="sinks") as caught:
        Bundle.open(bundle.path)
    assert "\n" not in str(caught.value)


def test_cross_attention_and_a_tower_survive_the_manifest(bundle_of, tmp_path):
    bundle = bundle_of("mllama", "eager")
    first, *rest = bundle.config.text.layers
    text = replace(bundle.config.text, layers=(replace(first, mlp_size=96), *rest))
    changed = replace(bundle, path=tmp_path, files={}, pieces={})
    changed = replace(changed, config=replace(bundle.config, text=text))
    changed.write_manifest()
    assert Bundle.open(tmp_path) == changed


@pytest.mark.parametrize(
    "changes", [{"kv_from": 0, "heads": Heads(4, 4, 16)}, {"kv_from": 2}, {"kv_from": -1}]
)
def test_a_layer_reads_only_earlier_kv_of_its_own_shape(bundle_of, changes):
    text = bundle_of("llama3", "eager").config.text
    first, second, third = text.layers
    with pytest.raises(ModelError, match="layer 1 cannot read the KV of layer"):
        replace(text, layers=(first, replace(second, **changes), third))


def test_cross_attention_is_refused_beside_kv_of_another_shape(bundle_of):
    text = bundle_of("mllama", "eager").config.text
    with pytest.raises(ModelError, match="same key-value heads"):
        replace(text, layers=(replace(text.layers[0], heads=Heads(4, 4, 16)), *text.layers[1:]))


@pytest.mark.parametrize(("count", "cause"), [(0, "at least one"), (10**12, "limit is 4096")])
def test_a_count_of_layers_that_cannot_be_is_refused(model_of, tmp_path, count, cause):
    model = copy_with(model_of("llama"), tmp_path / "model", {"num_hidden_layers": count})
    with pytest.raises(ModelError, match=cause):
        export(model, tmp_path / "out")


@pytest.mark.parametrize("family", ["llama", "smolvlm", "llava", "mllama", "gemma4"])
def test_a_family_counts_its_pieces_before_it_writes_them(bundle_of, family):
    bundle = bundle_of(family, "eager")
    assert families.family_named(family).piece_count(bundle.config) == len(bundle.pieces)
