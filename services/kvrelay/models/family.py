"""What a family's one file provides, and what follows from that for every family alike."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvrelay.core.config import ModelConfig, TextConfig, with_sliced_head
from kvrelay.core.prompt_settings import ImageSettings
from kvrelay.models.adapters.tracing import NumberedCheckpoint, TracedParts
from kvrelay.models.checkpoints.checkpoint import Checkpoint
from kvrelay.models.decoder_parts import DecoderParts, text_piece_names
from kvrelay.models.encoders.parts import EncoderParts
from kvrelay.models.pieces import Parts
from kvrelay.models.pooling import HeadLayer
from kvrelay.models.vision.tower import Vision, read_processor
from kvrelay.models.weights import StandardWeights


@dataclass(frozen=True)
class Family:
    """`read_text` maps a config onto layer descriptions, and `weights` maps tensor names onto them.

    A config is transformers', as a dict with its defaults filled in. Bundles store `name`.
    Write `model_types` as a literal: it is read from the source, to refuse other models quickly.
    """

    name: str
    model_types: tuple[str, ...]
    read_text: Callable[[Mapping[str, Any]], TextConfig]
    weights: Callable[[Checkpoint, TextConfig], StandardWeights]
    vision: Vision | None = None

    def read_config(self, source: Mapping[str, Any]) -> ModelConfig:
        text = with_sliced_head(self.read_text(source))
        vision = self.vision.read_config(source) if self.vision else None
        towers = ("audio",) if self.vision else ("vision", "audio")
        unused = (name for name in towers if source.get(f"{name}_config"))
        return ModelConfig(
            self.name, text, vision, tuple(unused) if "text_config" in source else ()
        )

    def image_settings(
        self, folder: Path, config: ModelConfig, optional: bool = False
    ) -> ImageSettings | None:
        """They are `optional` for an export of text alone, whose folder may well have none."""
        if self.vision is None or config.vision is None:
            return None
        return read_processor(folder, self.vision.read_images, optional)

    def without_images(self, config: ModelConfig) -> ModelConfig:
        """Leave out the vision tower, and the layers that text alone skips."""
        layers = tuple(config.text.layers[index] for index in _text_layers(config.text))
        name = (self.vision and self.vision.decoder_family) or self.name
        text = replace(config.text, layers=layers, injected_layers=0)
        return replace(config, family=name, text=text, vision=None)

    def parts(
        self,
        checkpoint: Checkpoint,
        whole: ModelConfig,
        kept: ModelConfig,
        head: Sequence[HeadLayer] = (),
        finished: Container[str] = (),
    ) -> Parts:
        """`whole` describes the checkpoint, and `kept` what is exported. `head` is an encoder's.

        The text model's pieces that are `finished` may be left out.
        """
        decoder = kept.text, self.weights(checkpoint, whole.text), _kept_layers(whole, kept)
        text = EncoderParts(*decoder, head) if kept.encoder else DecoderParts(*decoder)
        yield from text.without(finished)
        if self.vision and kept.vision:
            yield from self.vision.parts(checkpoint, kept)

    def traced_parts(
        self, checkpoint: NumberedCheckpoint, whole: ModelConfig, kept: ModelConfig
    ) -> Parts:
        """The decoder's pieces, with rows that say where in the checkpoint they are from."""
        weights = self.weights(checkpoint, whole.text)
        yield from TracedParts(kept.text, weights, _kept_layers(whole, kept))

    def piece_count(self, config: ModelConfig) -> int:
        if config.encoder:
            return len(config.text.layers) + 1
        tower = self.vision.piece_count(config.vision) if self.vision and config.vision else 0
        cross = 3 * len(config.text.cross_layers)  # each has `in`, `image_kv` and `out`
        return len(text_piece_names(config.text)) + cross + tower


def _kept_layers(whole: ModelConfig, kept: ModelConfig) -> Sequence[int]:
    return range(len(whole.text.layers)) if kept.vision else _text_layers(whole.text)


def _text_layers(config: TextConfig) -> list[int]:
    return [index for index in range(len(config.layers)) if index not in config.cross_layers]
