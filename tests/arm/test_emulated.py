"""aarch64 under qemu gives the bits that x86 does. `make test-arm` sets the emulator up."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from PIL import Image, ImageCms, ImageFilter

from tests.arm.pictures import digests
from tests.families.baseline import Baseline
from tests.numerics.bundles import CASES
from tests.numerics.conftest import assert_recorded, case_of, encoder_of, recorded
from tests.numerics.test_moves import assert_unchanged_by_a_move
from tests.packed.products import check_exact_products
from tests.packed.routed import ROUTED
from tests.support import cluster as clusters
from tests.support.pictures import noise

__all__ = ["assert_recorded", "case_of", "encoder_of", "recorded"]

pytestmark = pytest.mark.emulated

CORES = {"neoverse-n1": "neon+dotprod", "neoverse-v1": "neon+dotprod+i8mm"}
on_each_core = pytest.mark.parametrize("core", CORES)


def python_of(core):
    return str(Path(sys.prefix) / "aarch64" / core / "python")


def output_of(python, module, *arguments):
    command = [python, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@on_each_core
def test_every_family_gives_the_recorded_bits(assert_recorded, core):
    assert_recorded(partial(output_of, python_of(core)), CASES, CORES[core])


@on_each_core
def test_products_are_exact_at_every_size(core):
    """Both modules check their own results, against whole numbers and against torch."""
    printed = output_of(python_of(core), "tests.packed.products").split()
    assert printed[:2] == [CORES[core], check_exact_products()]
    assert len(output_of(python_of(core), "tests.packed.routed").split()) == len(ROUTED)


@on_each_core
def test_smollm2_gives_the_tokens_of_x86(exported, core):
    bundle = exported("HuggingFaceTB/SmolLM2-135M-Instruct")
    flags = "--seed", 7, "--temperature", 1, "--max-tokens", 48, "--ignore-eos", "--json"
    ours, theirs = (
        json.loads(output_of(python, "kvrelay.cli", "run", bundle.path, "Tell me a story.", *flags))
        for python in (sys.executable, python_of(core))
    )
    assert len(set(ours["token_ids"])) > 24
    assert theirs["token_ids"] == ours["token_ids"]


def test_image_files_give_the_same_pixels(bundle_of, tmp_path):
    for seed in range(24):
        noise(17 + 41 * seed, 900 - 37 * seed, seed).save(tmp_path / f"size-{seed}.png")
    photo = noise(333, 222).filter(ImageFilter.SMOOTH)
    for suffix in "jpg", "webp", "gif", "avif", "tiff":
        photo.save(tmp_path / f"plain.{suffix}")
    photo.save(tmp_path / "progressive.jpg", progressive=True, subsampling="4:2:2")
    photo.resize((3000, 2000)).save(tmp_path / "large.jpg")
    photo.convert("CMYK").save(tmp_path / "cmyk.jpg")
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    photo.save(tmp_path / "profile.jpg", icc_profile=profile)
    Image.merge("RGBA", [*photo.split(), photo.convert("L")]).save(tmp_path / "alpha.png")
    heic = Path(__file__).parents[1] / "prompt" / "quadrants_turned.heic"
    (tmp_path / heic.name).write_bytes(heic.read_bytes())
    prompts = [bundle_of(it).prompt_folder for it in ("smolvlm", "llava", "mllama", "qwen3_vl")]
    theirs = output_of(python_of("neoverse-n1"), "tests.arm.pictures", tmp_path, *prompts)
    assert json.loads(theirs) == digests(tmp_path, *prompts)


def test_an_answer_about_images_moves_between_x86_and_arm(bundle_of, tmp_path, monkeypatch):
    baseline = Baseline(bundle := bundle_of("smolvlm"), long_tokens=700)
    monkeypatch.setattr(clusters, "PATIENCE", 3600)
    with clusters.Cluster(bundle.path, tmp_path) as cluster:
        cluster.add_worker("decode")
        for role, core in zip(("prefill", "decode"), CORES, strict=True):
            with monkeypatch.context() as patch:
                patch.setattr(clusters, "KVRELAY", [python_of(core), "-m", "kvrelay.cli"])
                cluster.add_worker(role).wait_ready()
        assert_unchanged_by_a_move(cluster, baseline, CORES.values())
