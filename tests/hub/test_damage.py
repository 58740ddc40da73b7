"""A bundle with one value changed and its checksums made to match is refused, or it answers.

A crash in a kernel would end the test's process.
"""

import json
import random
from contextlib import suppress

import pytest
import torch

from kvrelay.core.bundle import PACKED_WEIGHTS, REWRITES, TABLES, Bundle
from kvrelay.core.errors import BundleError, ComputeError, InvalidRequestError, ModelError
from kvrelay.engine.engine import Engine
from kvrelay.engine.settings import EngineSettings
from kvrelay.hub.served_adapters import resolve_adapter
from kvrelay.kernels.packed import PackedMatrix
from kvrelay.prompt.layouts import Layouts
from kvrelay.runner import Embedder
from tests.encoders.conftest import encoder_of
from tests.families.adapters import write_adapter
from tests.hub.forgery import answer_of, as_downloaded, forge_file, forged_manifest, forged_tensors

__all__ = ["encoder_of"]

GONE = object()
ODD_VALUES = (GONE, None, True, "x", [], {}, -1, 0, 1, 0.5, float("nan"), 1 << 31, 1 << 63, 1 << 64)
# A change to these lowers another program, which takes seconds. They have tests of their own.
LOWERED_FROM = {"description", "max_rows"}
slow = pytest.mark.slow


def places(value, path=()):
    """The path of each value in some JSON, and that value."""
    inner = enumerate(value) if isinstance(value, list) else ()
    for key, each in value.items() if isinstance(value, dict) else inner:
        if key not in LOWERED_FROM:
            yield (*path, key), each
            yield from places(each, (*path, key))


def damage(document, rng):
    """Change one value. Each name is as likely, or nearly all changes would be to tensors."""
    found = list(places(document))
    by_name = {}
    for path, value in found:
        last = [key for key in path if isinstance(key, str) and "." not in key][-1:]
        by_name.setdefault((path[0], *last), []).append((path, value))
    alike = rng.choice(list(by_name.values()))
    (*parents, key), old = rng.choice(alike)
    near = [value for _, value in rng.choices(alike, k=4)]
    if type(old) is int:
        near += [old + step for step in (-64, -8, -1, 1, 8, 64)] + [old * 2, old // 2, old << 12]
    new = not old if type(old) is bool else rng.choice(rng.choice((near, near, ODD_VALUES)))
    for parent in parents:
        document = document[parent]
    if new is GONE:
        del document[key]
    else:
        document[key] = json.loads(json.dumps(new))
    return f"{[*parents, key]} = {new!r:.80}"


def damage_manifest(folder, rng):
    with forged_manifest(folder) as manifest:
        return damage(manifest, rng)


def damage_settings(folder, rng):
    (path,) = folder.glob("prompt/*s.json")  # settings.json, or an encoder's layouts.json
    change = damage(settings := json.loads(path.read_bytes()), rng)
    forge_file(folder, f"prompt/{path.name}", json.dumps(settings).encode())
    return change


def damage_tensor(folder, rng, file=TABLES):
    changes = {
        "shorter": lambda it: it[:-1],
        "narrower": lambda it: it[..., :-1],
        "one value": lambda it: it.flatten()[:1],
        "with another axis": lambda it: it[None],
        "twice over": lambda it: torch.cat([it, it]),
        **{str(kind): lambda it, kind=kind: it.to(kind) for kind in (torch.int8, torch.float64)},
        "half": torch.Tensor.half,
    }
    with forged_tensors(folder, file) as (tensors, _):
        name, how = rng.choice(sorted(tensors)), rng.choice(sorted(changes))
        tensors[name] = changes[how](torch.atleast_1d(tensors[name]))
    return f"{name} is {how}"


def count_refusals(bundle, tmp_path, damages, use, trials):
    folder, refusals = as_downloaded(bundle, tmp_path), 0
    use(folder)
    sound = {path: path.read_bytes() for path in folder.rglob("*.*")}
    for trial in range(trials):
        rng = random.Random(f"{bundle.config.family} {trial}")
        print(trial, rng.choice(damages)(folder, rng))
        try:
            # Sound values can still make a model that overflows, or whose context is too short.
            with suppress(ComputeError, InvalidRequestError):
                use(folder)
        except BundleError as error:
            assert str(error).isprintable()
            refusals += 1
        for path, data in sound.items():
            if path.read_bytes() != data:
                path.unlink()
                path.write_bytes(data)
    return refusals


EVERYWHERE = (*[damage_manifest] * 6, damage_settings, damage_tensor)


@pytest.mark.parametrize(
    ("family", "backend", "trials"),
    [
        ("llama", "executorch", 20),
        *(
            pytest.param(family, "executorch", 40, marks=slow)
            for family in ("gemma4", "lfm2_moe", "gpt_oss", "qwen3_moe", "phi3", "smolvlm")
        ),
        *(pytest.param(it, "eager", 40, marks=slow) for it in ("mllama", "qwen3_5", "llava")),
    ],
)
def test_a_decoder_with_one_value_changed(bundle_of, tmp_path, family, backend, trials):
    bundle = bundle_of(family, backend)

    def use(folder):
        assert answer_of(folder, with_picture=bool(bundle.config.vision)) is not None

    assert trials / 4 < count_refusals(bundle, tmp_path, EVERYWHERE, use, trials) < trials


@slow
@pytest.mark.parametrize("name", ["mpnet", "qwen3"])
def test_an_embedder_with_one_value_changed(encoder_of, exported, tmp_path, name):
    def use(folder):
        assert len(Embedder(folder, 1).embed(["Hello", "Once upon a time " * 4]).vectors) == 2

    assert 15 < count_refusals(exported(encoder_of(name)), tmp_path, EVERYWHERE, use, 60) < 60


@slow
def test_rewrites_with_one_value_changed(bundle_of, model_of, tmp_path):
    write_adapter(model_of("llama"), tmp_path / "adapter")

    def damage_index(folder, rng):
        with forged_tensors(folder, REWRITES) as (_, metadata):
            change = damage(index := json.loads(metadata["index"]), rng)
            metadata["index"] = json.dumps(index)
        return change

    def use(folder):
        bundle = Bundle.open(folder)
        try:
            adapter = resolve_adapter("a", str(tmp_path / "adapter"), bundle)
        except ModelError as error:  # which also says that the adapter does not fit its base
            raise BundleError(str(error)) from error
        Engine.load(bundle, EngineSettings(threads=1, adapters=(adapter,)))

    damages = damage_index, lambda folder, rng: damage_tensor(folder, rng, REWRITES)
    assert 15 < count_refusals(bundle_of("llama"), tmp_path, damages, use, 60) < 60


def first_layer(manifest):
    return manifest["config"]["text"]["layers"][0]["attention"]


def head(manifest):
    return manifest["pieces"]["text.head"]


def with_file(name):
    return lambda it: it["files"].update({name: it["files"][TABLES]})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        *((with_file(name), "cannot be the name") for name in ("/a", "../a", "prompt/../a", "*")),
        (lambda it: head(it).update(weights="../weights.bin"), "not among the files"),
        (lambda it: head(it)["tensors"]["project.data"].update(offset=4), "not aligned"),
        (lambda it: head(it)["tensors"]["project.data"].update(dtype="O"), "cannot have the type"),
        (lambda it: it["pieces"].update(again=it["pieces"]["text.0.out"]), "overlap"),
        (lambda it: first_layer(it).update(window=1 << 63), "window is"),
        (lambda it: first_layer(it)["heads"].update(size=8192), "size of a head"),
        (lambda it: first_layer(it).update(gates=1), "config calls for"),
        (lambda it: it["config"]["text"].update(context=1 << 30), "context is"),
        (lambda it: it.update(model="a\x1b[2Jb"), "one short line"),
        (lambda it: it.update(export_flags=["--text-only\nrm a"]), "one short line"),
    ],
)
def test_a_forged_manifest_is_refused_with_its_cause(bundle_of, tmp_path, change, cause):
    folder = as_downloaded(bundle_of("llama"), tmp_path)
    with forged_manifest(folder) as manifest:
        change(manifest)
    with pytest.raises(BundleError, match=f"owner/bundle is damaged.*{cause}") as caught:
        answer_of(folder)
    assert "kvrelay export" not in str(caught.value)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"tile_size": 24}, "tile size is 24"), ({"family": "x"}, "no tiling called")],
)
def test_image_settings_must_fit_the_tower(bundle_of, tmp_path, change, cause):
    folder = as_downloaded(bundle_of("smolvlm", "eager"), tmp_path)
    settings = json.loads((folder / "prompt/settings.json").read_bytes())
    settings["images"] |= change
    forge_file(folder, "prompt/settings.json", json.dumps(settings).encode())
    with pytest.raises(BundleError, match=cause):
        answer_of(folder)


@pytest.mark.parametrize(("tensor", "value"), [("bits", 0), ("bits", 4), ("inputs", 0)])
def test_sizes_inside_the_weights_are_checked_too(bundle_of, tmp_path, tensor, value):
    folder = as_downloaded(bundle := bundle_of("llama"), tmp_path)
    data = bytearray((folder / PACKED_WEIGHTS).read_bytes())
    data[bundle.pieces["text.head"]["tensors"][f"project.{tensor}"]["offset"]] = value
    forge_file(folder, PACKED_WEIGHTS, data)
    with pytest.raises(BundleError):
        answer_of(folder)


@pytest.mark.parametrize(("outputs", "inputs"), [(0, 64), (64, 0), (64, 1 << 22)])
def test_a_matrix_that_is_empty_or_too_wide_for_the_stack_is_refused(outputs, inputs):
    from kvrelay.kernels.builder import linear_program
    from kvrelay.kernels.program import Workspace
    from kvrelay.kernels.threads import run_in_turn

    bits = torch.full((outputs // 32,), 8, dtype=torch.uint8)
    data = torch.empty(outputs * inputs, dtype=torch.uint8)
    matrix = PackedMatrix(inputs, data, bits, torch.ones(outputs))
    with pytest.raises(BundleError, match="do not fit"):
        linear_program(matrix, Workspace(run_in_turn, 1))


@pytest.mark.parametrize(
    "template", ["{{ cycler.__init__.__globals__.os.getpid() }}", "{% include 'tokenizer.json' %}"]
)
def test_a_chat_template_reaches_neither_python_nor_a_file(bundle_of, tmp_path, template):
    folder = as_downloaded(bundle_of("llama"), tmp_path)
    settings = json.loads((folder / "prompt/settings.json").read_bytes())
    settings["chat"]["template"] += template
    forge_file(folder, "prompt/settings.json", json.dumps(settings).encode())
    with pytest.raises(InvalidRequestError, match=r"unsafe|no loader"):
        answer_of(folder)


@pytest.mark.parametrize("text", ["{text.__class__}", "{text:>999999999}", "{0}"])
def test_a_layout_has_no_field_but_its_texts(tmp_path, text):
    layouts = {"by_prompt": {"": {"runs": [{"text": text}]}}}
    (tmp_path / "layouts.json").write_text(json.dumps(layouts))
    with pytest.raises(BundleError, match="no field but"):
        Layouts.read(tmp_path)
