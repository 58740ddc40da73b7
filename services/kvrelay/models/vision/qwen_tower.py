"""The tower of Qwen3-VL and Qwen3.5, which takes a whole picture at its own shape.

A merger makes each square of patches one position. Qwen3-VL has more mergers on earlier layers.
"""

import math
from collections.abc import Generator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Resampling
from torch import Tensor

from kvrelay.core.config import ModelConfig, VisionConfig, require_supported
from kvrelay.core.errors import ModelError
from kvrelay.core.layers import Heads
from kvrelay.core.prompt_settings import ImageSettings
from kvrelay.core.stored_values import require, require_within
from kvrelay.kernels.attention import AttentionKernel
from kvrelay.kernels.elementary import cosines_and_sines, inverse_powers
from kvrelay.models.backend import Backend
from kvrelay.models.checkpoints.checkpoint import Checkpoint
from kvrelay.models.pieces import Affine, Parts, Piece
from kvrelay.models.rotation import rotate, writing
from kvrelay.models.shapes import AtLeast, Shapes, tower_shapes
from kvrelay.models.torch_block import ACTIVATIONS
from kvrelay.models.vision.encoder import Encoder, LayerNames, encoder_parts, layer_norm
from kvrelay.models.vision.tower import CLIP_COLORS, ImageFeatures, Vision, colors
from kvrelay.prompt.images.tiles import Tiles

_EPS = 1e-6
_SQUARES_IN_A_STEP = 512
_NAMES = LayerNames(
    ("attn.qkv",), "attn.proj", ("norm1", "norm2"), ("mlp.linear_fc1", "mlp.linear_fc2")
)
# What transformers' processor takes for a setting that was not saved.
_USUAL = {**CLIP_COLORS, "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}}


def tapped_layers(source: Mapping[str, Any]) -> list[int]:
    """DeepStack: the tower's layers whose outputs are added to the decoder's first layers."""
    if source["model_type"] not in ("qwen3_vl", "qwen3_vl_moe"):
        return []  # Qwen3.5's config may list some, and its model has none
    return list(source["vision_config"]["deepstack_visual_indexes"])


def _read_vision(source: Mapping[str, Any]) -> VisionConfig | None:
    if not (vision := source.get("vision_config")):
        return None
    require_supported(vision, "in_channels", 3)
    width, heads, tapped = vision["hidden_size"], vision["num_heads"], tapped_layers(source)
    Heads(heads, heads, width // heads)  # refused now, before any weights are fetched
    if len(set(tapped) & set(range(vision["depth"]))) != len(tapped):
        raise ModelError(f"deepstack_visual_indexes={tapped} are not layers of the vision tower")
    options = {
        "activation": require_supported(vision, "hidden_act", *ACTIVATIONS),
        "eps": _EPS,
        "theta": float(vision["rope_parameters"]["rope_theta"]),
        "tapped": tapped,
    }
    patch, merge = vision["patch_size"], vision["spatial_merge_size"]
    return VisionConfig(width, vision["depth"], heads, patch * merge, patch, 0, options)


def _read_images(config: dict[str, Any], images: dict[str, Any]) -> ImageSettings:
    images = _USUAL | {name: value for name, value in images.items() if value is not None}
    vision = config["vision_config"]
    sizes = images["size"] | images
    least = sizes.get("min_pixels") or sizes["shortest_edge"]
    most = sizes.get("max_pixels") or sizes["longest_edge"]
    return ImageSettings(
        "qwen",
        "<|image_pad|>",
        vision.get("patch_size", 16) * vision.get("spatial_merge_size", 2),
        positions_per_tile=0,
        pixel_range=(least, most),
        video_token="<|video_pad|>",
        **colors(images, Resampling.BICUBIC),
    )


def _parts(checkpoint: Checkpoint, config: ModelConfig) -> Parts:
    vision = config.require_vision()
    tower = checkpoint.prefix("patch_embed.proj.weight")
    weight, bias = checkpoint.affine(f"{tower}patch_embed.proj")
    # The convolution spans frames too, and a still picture is every one of them.
    embed = writing(Affine(weight.sum(2).flatten(1), bias))
    yield "vision.patches", Piece("projection", {"project": embed})
    yield "vision.positions", rotate(checkpoint.tensor(f"{tower}pos_embed.weight"))
    yield from encoder_parts("vision", vision.layers, vision, checkpoint, f"{tower}blocks.", _NAMES)
    more = (f"deepstack_merger_list.{i}" for i in range(len(vision.options["tapped"])))
    for number, name in enumerate(("merger", *more)):
        yield from _merger_parts(checkpoint, f"{tower}{name}.", f"vision.merger.{number}", config)


def _merger_parts(checkpoint: Checkpoint, source: str, name: str, config: ModelConfig) -> Parts:
    """A merger's input is a square of patches side by side, each with its own residual rotation.

    Its LayerNorm is over one patch in the last merger, and over the whole square in DeepStack's.
    """
    vision = config.require_vision()
    width = vision.hidden_size * vision.patches_in(1)
    weight, bias = checkpoint.affine(f"{source}linear_fc1", width, width)
    scale, shift = (
        (each := checkpoint.tensor(f"{source}norm.{part}")).repeat(width // len(each))
        for part in ("weight", "bias")
    )
    shifted = (weight.double() @ shift.double()).float()
    folded = rotate((weight * scale).view(width, -1, vision.hidden_size)).flatten(1)
    up = Affine(folded, shifted if bias is None else bias + shifted)
    yield f"{name}.up", Piece("projection", {"project": up}, {"activation": "gelu"})
    down = checkpoint.affine(f"{source}linear_fc2", config.text.hidden_size, width)
    yield f"{name}.down", Piece("projection", {"project": down})


def _shapes(config: ModelConfig) -> Shapes:
    vision = config.require_vision()
    shapes, tapped = tower_shapes(vision), vision.options["tapped"]
    require_within("the tower's theta", vision.options["theta"], 1.0, math.inf)
    require(not vision.tile_size % vision.patch_size, "a square is not whole patches")
    layers = len(set(tapped) & set(range(vision.layers)))
    require(layers == len(tapped) == config.text.injected_layers, "its tapped layers do not fit")
    shapes.tables["vision.positions"] = AtLeast(1), vision.hidden_size
    square = vision.hidden_size * vision.patches_in(1)
    for number in range(1 + len(tapped)):
        shapes.add_projection(f"vision.merger.{number}.up", square, square)
        shapes.add_projection(f"vision.merger.{number}.down", square, config.text.hidden_size)
    return shapes


class QwenTower:
    """Its rows are the patches of the first position, then of the second, and so on."""

    def __init__(self, config: ModelConfig, backend: Backend, kernel: AttentionKernel) -> None:
        self._config = vision = config.require_vision()
        self._merge = vision.tile_size // vision.patch_size
        self._embed = backend.piece("vision.patches")
        self._positions = backend.table("vision.positions")
        self._encoder = Encoder("vision", vision.layers, vision, backend, kernel)
        self._mergers = [
            [backend.piece(f"vision.merger.{number}.{part}") for part in ("up", "down")]
            for number in range(1 + len(vision.options["tapped"]))
        ]

    def encode(self, tiles: Tiles) -> Generator[None, None, ImageFeatures]:
        shape = tiles.rows * self._merge, tiles.columns * self._merge
        x = self._embed(self._patches(tiles))[0] + self._learned_positions(shape)
        tapped, more = self._config.options["tapped"], []
        for layer in self._encoder.sliced_layers(x, self._rope(shape)):
            yield
            if layer in tapped:
                squares = layer_norm(self._squares(x), _EPS)
                more.append((yield from self._merged(1 + tapped.index(layer), squares)))
        rows = yield from self._merged(0, self._squares(layer_norm(x, _EPS)))
        return ImageFeatures(torch.cat([rows, *more], dim=1), tiles.rows)

    def _patches(self, tiles: Tiles) -> Tensor:
        size, merge = self._config.patch_size, self._merge
        pixels = torch.from_numpy(tiles.pixels).view(tiles.rows, 3, merge, size, -1, merge, size)
        return pixels.permute(0, 4, 2, 5, 1, 3, 6).reshape(-1, 3 * size * size)

    def _learned_positions(self, shape: tuple[int, int]) -> Tensor:
        """The table is a square, which is stretched over the picture."""
        side = math.isqrt(len(self._positions))
        square = self._positions[: side * side].float().view(side, side, -1)
        grid = _stretched(_stretched(square.transpose(0, 1), shape[1]).transpose(0, 1), shape[0])
        return self._in_order(grid)

    def _rope(self, shape: tuple[int, int]) -> NDArray[np.float32]:
        """Half of a head's pairs of channels rotate by the patch's row, and half by its column."""
        pairs = self._config.hidden_size // self._config.heads // 4
        frequencies = inverse_powers(self._config.options["theta"], pairs)
        places = self._in_order(torch.from_numpy(np.indices(shape)).permute(1, 2, 0)).numpy()
        angles = (places[:, :, None] * frequencies).reshape(len(places), -1)
        return cosines_and_sines(angles).astype(np.float32)

    def _in_order(self, grid: Tensor) -> Tensor:
        """Flatten [row, column, width] into the tower's order, one square after another."""
        squares = grid.unflatten(1, (-1, self._merge)).unflatten(0, (-1, self._merge))
        return squares.transpose(1, 2).reshape(-1, grid.shape[2])

    def _squares(self, x: Tensor) -> Tensor:
        return x.view(len(x) // self._merge**2, -1)

    def _merged(self, number: int, squares: Tensor) -> Generator[None, None, Tensor]:
        up, down = self._mergers[number]
        rows: list[Tensor] = []
        for part in squares.split(_SQUARES_IN_A_STEP):
            yield
            rows += down(*up(part))
        return torch.cat(rows)


def _stretched(grid: Tensor, length: int) -> Tensor:
    """Interpolate linearly along the first axis, keeping both ends. torch's own varies by CPU."""
    spaces = max(length - 1, 1)
    below, rests = np.divmod(np.arange(length) * (len(grid) - 1), spaces)
    above = np.minimum(below + 1, len(grid) - 1)
    shares = torch.from_numpy((rests / spaces).astype(np.float32))[:, None, None]
    return grid[below].mul_(1 - shares).add_(grid[above].mul_(shares))


QWEN_VISION = Vision(
    read_config=_read_vision,
    read_images=_read_images,
    parts=_parts,
    piece_count=lambda config: config.layers + 4 + 2 * len(config.options["tapped"]),
    tower=QwenTower,
    shapes=_shapes,
)
