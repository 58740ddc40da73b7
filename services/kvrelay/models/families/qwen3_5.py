"""Qwen3.5, dense: Gated DeltaNet in most layers, gated attention in the rest, and Qwen's tower."""

from dataclasses import replace

from torch import Tensor

from kvrelay.core.config import TextConfig, require_supported
from kvrelay.core.layers import DeltaNetLayer, Layer, layer_count
from kvrelay.models.family import Family
from kvrelay.models.pieces import Affine, stacked
from kvrelay.models.transformers_config import (
    Fields,
    read_decoder,
    read_layer,
    text_fields,
    with_image_positions,
)
from kvrelay.models.vision.qwen_tower import QWEN_VISION
from kvrelay.models.weights import AttentionInput, Extras, RecurrentInput, StandardWeights


def read_text(source: Fields) -> TextConfig:
    return read_hybrid(text_fields(source, "qwen3_5_text"))


def read_hybrid(fields: Fields) -> TextConfig:
    require_supported(fields, "hidden_act", "silu")  # the convolution's too
    indices = range(layer_count(fields["num_hidden_layers"]))
    return read_decoder(fields, [_read_layer(fields, index) for index in indices])


def _read_layer(fields: Fields, index: int) -> Layer:
    if fields["layer_types"][index] == "linear_attention":
        return DeltaNetLayer(
            key_heads=fields["linear_num_key_heads"],
            value_heads=fields["linear_num_value_heads"],
            key_size=fields["linear_key_head_dim"],
            value_size=fields["linear_value_head_dim"],
            taps=fields["linear_conv_kernel_dim"],
            mlp_size=fields["intermediate_size"],
        )
    layer = read_layer(fields, index)
    layer = replace(layer, qk_norm=True, gates=layer.heads.size)
    return with_image_positions(layer, fields, usual=(11, 11, 10))


class Qwen35Weights(StandardWeights):
    zero_centered_norms = True

    def projections(self, index: int, widths: dict[str, int]) -> list[Affine]:
        return super().projections(index, widths | {"q": 2 * widths["q"]})

    def attention_input(self, index: int) -> AttentionInput:
        """In `q_proj`, each head's gates follow its queries."""
        source, heads = super().attention_input(index), self.heads(index)

        def half(rows: Tensor, which: int) -> Tensor:
            return rows.unflatten(0, (heads.queries, 2, -1))[:, which].flatten(0, 1)

        weight, bias = source.query
        query, gate = (
            Affine(half(weight, which), None if bias is None else half(bias, which))
            for which in (0, 1)
        )
        return replace(source, query=query, gate=gate)

    def recurrent_input(self, index: int) -> RecurrentInput:
        name, layer = self.mixer_name(index), self.config.layers[index]
        assert isinstance(layer, DeltaNetLayer)
        read, heads = self.checkpoint.tensor, layer.value_heads
        widths = {"qkv": layer.channels, "z": layer.result_width, "b": heads, "a": heads}
        linears = (
            Affine(read(f"{name}.in_proj_{part}.weight", width, self.config.hidden_size))
            for part, width in widths.items()
        )
        tables = {
            "weights": read(f"{name}.conv1d.weight", layer.channels, 1, layer.taps)[:, 0].T,
            "decay_rates": read(f"{name}.A_log", heads).double().exp().float(),
            "decay_biases": read(f"{name}.dt_bias", heads),
        }
        return RecurrentInput(self.opening_norm(index), stacked(*linears), tables)

    def extras(self, index: int) -> Extras:
        name, layer = self.mixer_name(index), self.config.layers[index]
        if not isinstance(layer, DeltaNetLayer):
            return Extras()
        norm = self.checkpoint.tensor(f"{name}.norm.weight", layer.value_size)  # not zero-centered
        return Extras(result_norm=norm.repeat(layer.value_heads))


FAMILY = Family("qwen3_5", ("qwen3_5", "qwen3_5_text"), read_text, Qwen35Weights, QWEN_VISION)
