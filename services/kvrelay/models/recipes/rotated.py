"""The stream is rotated as `folding` describes, so that pieces hold linear layers alone.

It takes a Llama's layers and no others. Llama keeps it, since fingerprints and stored KV depend on
the recipe, and vision towers write their rows into its stream.
"""

from torch import Tensor

from kvrelay.core.config import TextConfig
from kvrelay.core.errors import ModelError
from kvrelay.models.decoder_weights import AttentionInput, Extras, LayerInput, Mlp
from kvrelay.models.folding import balanced_mlp, reading, rotate, stacked, writing
from kvrelay.models.pieces import Affine, Parts, Piece


class RotatedRecipe:
    def __init__(self, config: TextConfig) -> None:
        if config.activation != "silu" or config.logit_cap:
            raise ModelError("the rotated recipe takes SiLU and uncapped logits only")
        self._config = config
        self._options = {"eps": config.norm_eps}

    def stream(self, embeddings: Tensor) -> Tensor:
        return rotate(embeddings)

    def opening(self, index: int, source: LayerInput) -> Piece:
        return Piece("projection", {"project": _qkv(source)}, self._options)

    def block(
        self, index: int, out: Affine, mlp: Mlp, extras: Extras, following: LayerInput | None
    ) -> Piece:
        if any(each is not None for each in vars(extras).values()):
            raise ModelError("the rotated recipe takes attention and an MLP only")
        gate = reading(mlp.gate, mlp.norm)
        up, down = balanced_mlp(gate.weight, reading(Affine(mlp.up), mlp.norm).weight, mlp.down)
        linears = {
            "gate": gate,
            "up": Affine(up),
            "down": writing(Affine(down), mlp.gain),
            "out": writing(out),
        }
        if following:
            linears["next"] = _qkv(following)
        masked = {"masked": True} if index in self._config.cross_layers else {}
        return Piece("gated_block", linears, self._options | masked)

    def head(self, linear: Affine, norm: Affine) -> Piece:
        return Piece("projection", {"project": reading(linear, norm)}, self._options)


def cross_attention_parts(name: str, source: AttentionInput, eps: float) -> Parts:
    query, *keys_values = source.linears
    yield f"{name}.in", Piece("projection", {"project": reading(query, source.norm)}, {"eps": eps})
    yield f"{name}.image_kv", Piece("projection", {"project": reading(stacked(*keys_values))})
    if source.query_norm is None or source.key_norm is None:
        raise ModelError("cross-attention needs norms on its queries and keys")
    yield f"{name}.key_scale", source.query_norm * source.key_norm


def _qkv(source: LayerInput) -> Affine:
    if not isinstance(source, AttentionInput) or source.gate:
        raise ModelError("the rotated recipe takes attention with no gate only")
    return reading(stacked(*source.linears), source.norm)
