"""The shapes that a config calls for in a bundle's tables, and between its pieces."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from kvrelay.core.config import TextConfig, VisionConfig, has_own_input, head_names
from kvrelay.core.layers import AttentionLayer, CrossAttentionLayer, Experts
from kvrelay.kernels.recurrence import table_shapes
from kvrelay.models.decoder_parts import EMBEDDINGS, LAYER_EMBEDDINGS, layer_tables


class AtLeast(NamedTuple):
    length: int


class Widths(NamedTuple):
    """Of the rows that a piece takes and returns."""

    inputs: list[int]
    outputs: list[int]


Shape = tuple[int | AtLeast, ...]


@dataclass
class Shapes:
    pieces: dict[str, Widths] = field(default_factory=dict)
    tables: dict[str, Shape] = field(default_factory=dict)
    experts: dict[str, Experts] = field(default_factory=dict)  # of the pieces that have any

    def add_projection(self, name: str, inputs: int, outputs: int) -> None:
        self.pieces[name] = Widths([inputs], [outputs])

    def add_encoder(self, name: str, layers: int, width: int) -> None:
        """The pieces of a vision transformer."""
        self.add_projection(f"{name}.in", width, 3 * width)
        for index in range(layers):
            following = [3 * width] * (index + 1 < layers)
            self.pieces[f"{name}.{index}"] = Widths([width, width], [width, *following])


def fits(actual: tuple[int, ...], expected: Shape) -> bool:
    return len(actual) == len(expected) and all(
        length >= wanted.length if isinstance(wanted, AtLeast) else length == wanted
        for length, wanted in zip(actual, expected, strict=True)
    )


def text_shapes(text: TextConfig) -> Shapes:
    width, extra, shapes = text.hidden_size, text.layer_embedding_size, Shapes()
    shapes.tables[EMBEDDINGS] = AtLeast(text.vocab_size), width
    shapes.tables[LAYER_EMBEDDINGS] = AtLeast(text.vocab_size), len(text.layers) * extra
    shapes.experts = {f"text.{index}.out": each for index, each in text.experts.items()}
    for name in head_names(text):
        shapes.add_projection(name, width, math.ceil(text.vocab_size / text.head_slices))
    for index, layer in enumerate(text.layers):
        name, mixed = f"text.{index}", layer.result_width
        if isinstance(layer, CrossAttentionLayer):
            shapes.add_projection(f"{name}.in", width, mixed)
            shapes.add_projection(f"{name}.image_kv", width, layer.row_width - mixed)
            shapes.pieces[f"{name}.out"] = Widths([width, mixed, 1], [width])
            shapes.tables[f"{name}.key_scale"] = (layer.heads.size,)
            continue
        shapes.add_projection(f"{name}.in", width, layer.row_width)
        following = [] if has_own_input(text, index + 1) else [text.layers[index + 1].row_width]
        inputs = [width, mixed, extra] if extra else [width, mixed]
        shapes.pieces[f"{name}.out"] = Widths(inputs, [width, *following])
        own = _head_tables(layer) if isinstance(layer, AttentionLayer) else table_shapes(layer)
        shapes.tables |= {table: own[key] for key, table in layer_tables(text, index).items()}
    return shapes


def tower_shapes(vision: VisionConfig) -> Shapes:
    """What every tower has. Its family adds the rest."""
    shapes = Shapes()
    shapes.add_projection("vision.patches", 3 * vision.patch_size**2, vision.hidden_size)
    shapes.add_encoder("vision", vision.layers, vision.hidden_size)
    return shapes


def _head_tables(layer: AttentionLayer) -> dict[str, tuple[int, ...]]:
    heads = layer.heads
    norms = dict.fromkeys(("query_norm", "key_norm"), (heads.size,))
    return norms | {"key_bias": (heads.kv * heads.size,), "sinks": (heads.queries,)}
