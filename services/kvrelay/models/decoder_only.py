"""The text decoder of any family, seen as a plain Llama."""

from collections.abc import Collection
from dataclasses import replace

from torch import Tensor

from kvrelay.core.config import ModelConfig, TextConfig
from kvrelay.models.checkpoints.checkpoint import Checkpoint


def decoder_names(checkpoint: Checkpoint) -> tuple[str, str]:
    """The prefix of the decoder's tensors, and the name that an untied head has."""
    heads = (name for name in checkpoint.names() if name.endswith("lm_head.weight"))
    return checkpoint.prefix("embed_tokens.weight"), next(heads, "lm_head").removesuffix(".weight")


def decoder_only(config: ModelConfig, checkpoint: Checkpoint) -> tuple[ModelConfig, Checkpoint]:
    """Leave out the vision tower, and the cross-attention layers that text alone skips."""
    text = replace(config.text, cross_layers=())
    return ModelConfig("llama", text), _DecoderCheckpoint(checkpoint, config.text)


class _DecoderCheckpoint(Checkpoint):
    def __init__(self, whole: Checkpoint, config: TextConfig) -> None:
        prefix, head = decoder_names(whole)
        stack = range(config.layers + len(config.cross_layers))
        kept = [index for index in stack if index not in config.cross_layers]
        moves = {
            f"{prefix}embed_tokens.": "model.embed_tokens.",
            f"{prefix}norm.": "model.norm.",
            f"{head}.": "lm_head.",
            **{f"{prefix}layers.{old}.": f"model.layers.{new}." for new, old in enumerate(kept)},
        }
        self.files = whole.files
        self._whole = whole
        self._sources = {
            new + name.removeprefix(old): name
            for name in whole.names()
            for old, new in moves.items()
            if name.startswith(old)
        }

    def names(self) -> Collection[str]:
        return self._sources

    def read(self, name: str) -> Tensor:
        return self._whole.read(self._sources[name])
