"""Qwen's pictures: tiles and positions against transformers, the pixel budget, and no video."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image as Pillow
from safetensors.torch import load_file, save_file
from skimage import data as photos
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from kvrelay.core.errors import InvalidRequestError, ModelError
from kvrelay.core.job import Job, PlacedImage, Prompt, TokenRange
from kvrelay.core.request import Detail, Image
from kvrelay.engine.engine import Engine
from kvrelay.models.families import family_named
from kvrelay.models.rope import mrope_position_ids
from kvrelay.prompt.images.tiles import Tiler
from kvrelay.prompt.images.tilings import TILINGS
from kvrelay.prompt.prompter import Prompter
from tests.families.variants import LONG_CHAT, MOST_KL, chat_kl, copy_with, export, text_kl
from tests.support.pictures import encoded
from tests.support.reference import load_reference, noise_image, question
from tests.support.stack import stack

__all__ = ["stack"]

# As the published models have it.
SAVED = {
    "patch_size": 16,
    "size": {"shortest_edge": 65_536, "longest_edge": 16_777_216},
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
BUDGETS = {Detail.LOW: 256, Detail.AUTO: 1024, Detail.HIGH: 4096}
PHOTOS = {"wide": (2500, 310), "tall": (333, 1900), "tiny": (13, 9), "12 MP": (4000, 3000)}
MP4 = b"\0\0\0\x20ftypisom\0\0\2\0isomiso2avc1mp41" + bytes(50)


@pytest.fixture(scope="module")
def tiler():
    return Tiler(family_named("qwen3_5").vision.read_images({"vision_config": {}}, SAVED))


def processor(detail):
    size = SAVED["size"] | {"longest_edge": BUDGETS[detail] * 32 * 32}
    return Qwen2VLImageProcessorPil(**SAVED | {"size": size})


@pytest.mark.parametrize(
    "detail", ["auto", *(pytest.param(each, marks=pytest.mark.slow) for each in ("low", "high"))]
)
@pytest.mark.parametrize("photo", PHOTOS)
def test_tiles_and_positions_equal_those_of_transformers(tiler, model_of, photo, detail):
    data = encoded(Pillow.fromarray(photos.chelsea()).resize(PHOTOS[photo]), "JPEG")
    expected = processor(detail)([Pillow.open(io.BytesIO(data))], return_tensors="pt")
    tiles = tiler.tiles(image := Image(data, Detail(detail)))

    squares = tiles.pixels.reshape(tiles.rows, 3, 2, 16, tiles.columns, 2, 16)
    patches = squares.transpose(0, 4, 2, 5, 1, 3, 6).reshape(-1, 3, 16, 16)
    np.testing.assert_array_equal(patches, expected["pixel_values"].view(-1, 3, 2, 16, 16)[:, :, 0])

    markup, length = tiler.place(image, "it")
    spans = tuple(
        TokenRange(5 + row * length, length) for row in range(markup.count("<|image_pad|>"))
    )
    is_image = torch.tensor([[0] * 5 + [1] * len(spans) * length + [0] * 7])
    positions, _ = load_reference(model_of("qwen3_5")).model.get_rope_index(
        is_image, mm_token_type_ids=is_image, image_grid_thw=expected["image_grid_thw"]
    )
    ours = mrope_position_ids([PlacedImage(image, spans)], 0, is_image.shape[1])
    np.testing.assert_array_equal(ours, positions[:, 0].T)


@pytest.mark.parametrize("detail", Detail)
def test_any_shape_has_the_processors_grid_and_keeps_to_the_budget(tiler, detail):
    tiling, theirs = TILINGS["qwen"](tiler.settings), processor(detail)
    sides = np.exp(np.random.default_rng(0).uniform(0, np.log(65_535), (1500, 2))).astype(int)
    for width, height in sides.tolist():
        rows, columns = tiling.grid((width, height), detail)
        assert 1 <= rows * columns <= BUDGETS[detail]
        if max(width, height) <= 200 * min(width, height):  # or else it is refused
            assert 4 * rows * columns == theirs.get_number_of_image_patches(height, width)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl"])
def test_logits_with_two_pictures_match_transformers(model_of, bundle_of, monkeypatch, family):
    monkeypatch.setattr("kvrelay.models.vision.encoder._MOST_ROWS_IN_A_SLICE", 300)
    assert chat_kl(bundle_of(family, "eager"), model_of(family), LONG_CHAT) < MOST_KL["eager"]


def test_video_is_refused_by_name(bundle_of):
    prompter = Prompter.from_bundle(bundle_of("qwen3_5", "eager"))
    with pytest.raises(InvalidRequestError, match="image 1 is a video"):
        prompter.prompt(question("What happens?", Image(MP4)))
    with pytest.raises(InvalidRequestError, match="takes no video"):
        prompter.prompt((9, prompter.tokenizer.specials["<|video_pad|>"]))


async def test_a_video_part_is_refused_by_name(stack):
    await stack.start("qwen3_5")
    for part in {"type": "video_url", "video_url": {"url": "x"}}, {"type": "video", "video": ["x"]}:
        messages = [{"role": "user", "content": [part]}]
        assert "video" in await stack.refusal("/v1/chat/completions", model="m", messages=messages)


def test_spans_that_are_not_the_pictures_own_are_refused(bundle_of):
    engine, image = Engine.load(bundle_of("qwen3_vl", "eager")), noise_image(0, (24, 16))
    for spans, cause in (
        ([(1, 3), (5, 3)], "side by side"),
        ([(1, 3), (4, 2), (6, 4)], "spans of 3 positions"),
        ([(1, 3)], "2 tiles, but the prompt has room for 1"),
        ([(1, 4), (5, 4)], "6 positions, but the prompt has room for 8"),
    ):
        placed = PlacedImage(image, tuple(TokenRange(*each) for each in spans))
        with pytest.raises(InvalidRequestError, match=cause):
            list(engine.generate(Job(Prompt((9,) * 12, (placed,)))))


def test_a_published_checkpoint_with_its_drafting_head_and_older_settings(model_of, tmp_path):
    model = copy_with(model_of("qwen3_5"), tmp_path / "model")
    tensors = load_file(file := model / "model.safetensors")
    for other in "a.tower", "a.language_model.mtp":  # which come first, with the decoder's names
        tensors[f"{other}.layers.0.mlp.down_proj.weight"] = torch.ones(64, 128)
    save_file(tensors, file)
    settings = json.loads((file := model / "preprocessor_config.json").read_text())
    least, most = settings["size"]["shortest_edge"], settings.pop("size")["longest_edge"]
    file.write_text(json.dumps(settings | {"min_pixels": least, "max_pixels": most // 20}))
    assert chat_kl(export(model, tmp_path / "out"), model) < MOST_KL["eager"]


def test_the_text_alone_needs_no_image_settings(model_of, bundle_of, tmp_path):
    model = copy_with(model_of("qwen3_vl"), tmp_path / "model")
    (model / "preprocessor_config.json").unlink()
    with pytest.raises(ModelError, match="--text-only"):
        export(model, tmp_path / "out")
    bundle = export(model, tmp_path / "out", text_only=True)
    assert text_kl(bundle, model) < MOST_KL["eager"]
    assert bundle.config.text == replace(
        bundle_of("qwen3_vl", "eager").config.text, injected_layers=0
    )
