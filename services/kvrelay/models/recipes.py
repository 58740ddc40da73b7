"""The two recipes by which export rewrites a decoder: the same function, but accurate in int8.

Both keep outlier channels out of what a matmul quantizes, and need no calibration data. Sums are
taken in float64, so that exports on different machines seldom differ in any bit.

SmoothQuant is the general one. Llama keeps QuaRot, which suits int4 better: on SmolLM2-135M, the
mean KL divergence on Python code is 0.049 with QuaRot and 0.072 with SmoothQuant.
"""

from dataclasses import asdict, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from kvrelay.core.config import TextConfig
from kvrelay.core.errors import ModelError
from kvrelay.core.layers import ROUTER_GAINS, AttentionLayer, Experts, Layer
from kvrelay.models.blocks import INPUT_HADAMARD
from kvrelay.models.channel_maps import ChannelMap, Rewrite
from kvrelay.models.pieces import Affine, Expert, LazyExperts, Parts, Piece, stacked, widened
from kvrelay.models.rotation import reading, rotate, writing
from kvrelay.models.torch_block import hadamard_matrix
from kvrelay.models.weights import (
    AnyMlp,
    AttentionInput,
    Extras,
    LayerInput,
    Mlp,
    RecurrentInput,
    RoutedMlp,
)

# The share of a norm's weight, on a log scale, that SmoothQuant applies at run time. 1 is best if a
# channel is as large as its weight is small, and 1/2 if all channels are alike.
_RUN_TIME_SHARE = 0.75
_VALUES_AT_ONCE = 1 << 17  # their float64 copies stay in the L2 cache


class DecoderRecipe(Protocol):
    """Makes a decoder's pieces from its weights. `index` is a layer's."""

    def embeddings(self, rows: Tensor) -> Tensor: ...

    def opening(self, index: int, source: LayerInput) -> Piece: ...

    def layer(
        self, index: int, out: Affine, mlp: AnyMlp, extras: Extras, following: LayerInput | None
    ) -> Piece: ...

    def head(self, linear: Affine, norm: Affine) -> Piece: ...


class QuaRot:
    """Rotates the residual (see `rotation.py`), and folds each norm's weights into what reads it.

    It takes Llama's layers only: a post-norm's weights would not pass through the rotation.
    """

    hadamard = 32  # inside the MLP

    def __init__(self, config: TextConfig) -> None:
        if config.activation != "silu" or config.logit_cap:
            raise ModelError("the QuaRot recipe takes SiLU and uncapped logits only")
        self._config = config

    def embeddings(self, rows: Tensor) -> Tensor:
        return rotate(rows)

    def opening(self, index: int, source: LayerInput) -> Piece:
        linears, options = {"project": self._qkv(source)}, {"eps": self._config.norm_eps}
        rewrites = {"project": Rewrite(_after_norm(source.norm))}
        return Piece("projection", linears, options, rewrites=rewrites)

    def layer(
        self, index: int, out: Affine, mlp: AnyMlp, extras: Extras, following: LayerInput | None
    ) -> Piece:
        has_extras = any(each is not None for each in vars(extras).values())
        if isinstance(mlp, RoutedMlp) or mlp.gate is None or has_extras:
            raise ModelError("the QuaRot recipe takes attention and a gated MLP only")
        gate, up = reading(mlp.gate, mlp.norm), reading(Affine(mlp.up), mlp.norm).weight
        scale = _inner_scale(gate.weight, up, mlp.down).float()
        down = transformed(mlp.down / scale, self.hadamard)
        linears = {"out": writing(out), "gate": gate, "up": Affine(up.mul_(scale[:, None]))}
        linears["down"] = writing(Affine(down), mlp.gain)
        rewrites = {
            "out": Rewrite(outputs=ChannelMap(rotated=True)),
            "gate": Rewrite(_after_norm(mlp.norm)),
            "up": Rewrite(_after_norm(mlp.norm), ChannelMap(scale)),
            "down": Rewrite(
                ChannelMap(1 / scale, self.hadamard), ChannelMap(mlp.gain, rotated=True)
            ),
        }
        if following:
            linears["next"] = self._qkv(following)
            rewrites["next"] = Rewrite(_after_norm(following.norm))
        masked = {"masked": True} if index in self._config.cross_layers else {}
        options = _layer_options(self._config, self.hadamard) | masked
        return Piece("layer", linears, options, rewrites=rewrites)

    def head(self, linear: Affine, norm: Affine) -> Piece:
        return Piece(
            "projection", {"project": reading(linear, norm)}, {"eps": self._config.norm_eps}
        )

    def _qkv(self, source: LayerInput) -> Affine:
        if not isinstance(source, AttentionInput) or source.gate:
            raise ModelError("the QuaRot recipe takes attention with no gate only")
        return reading(stacked(*source.linears), source.norm)


def _after_norm(norm: Affine) -> ChannelMap:
    """What `reading` does to a linear layer's inputs."""
    return ChannelMap(norm.weight, rotated=True)


def cross_attention_parts(name: str, source: AttentionInput, eps: float) -> Parts:
    """What comes before a cross-attention layer's attention, under QuaRot."""
    query, *keys_values = source.linears
    yield f"{name}.in", Piece("projection", {"project": reading(query, source.norm)}, {"eps": eps})
    yield f"{name}.image_kv", Piece("projection", {"project": reading(stacked(*keys_values))})
    if source.query_norm is None or source.key_norm is None:
        raise ModelError("cross-attention needs norms on its queries and keys")
    yield f"{name}.key_scale", source.query_norm * source.key_norm


class SmoothQuant:
    """Leaves the residual alone, and evens out each matmul's input just before it.

    A norm's weights span orders of magnitude, and the small ones hold down the outlier channels.
    Folded into the next matrix, they would leave both it and its input with outliers. So each
    channel's scale is split between a run-time gain and the matrix, as in SmoothQuant (Xiao et al.
    2023), but judged from the weights alone. A Hadamard transform follows the gain.
    """

    hadamard = 64  # inside the MLP

    def __init__(self, config: TextConfig) -> None:
        self._config = config
        self._kind = "encoder_" * config.layer_norm  # what the names of its blocks begin with

    def embeddings(self, rows: Tensor) -> Tensor:
        return rows

    def opening(self, index: int, source: LayerInput) -> Piece:
        row, values = self._mixer_input(index, source)
        return self._projection(row, source.norm, {}, values)

    def layer(
        self, index: int, out: Affine, mlp: AnyMlp, extras: Extras, following: LayerInput | None
    ) -> Piece:
        linears, gains = {}, {}
        if size := self._value_hadamard(index):
            linears["out"] = Affine(transformed(out.weight, size), out.bias)
            inputs = ChannelMap(hadamard=size)
        else:
            norm = extras.result_norm
            norm = torch.ones(out.weight.shape[1]) if norm is None else norm
            gains["out"], inputs, (linears["out"],) = _smoothed(norm, out)
        options, rewrites = _layer_options(self._config, self.hadamard), {"out": Rewrite(inputs)}
        dense, experts = mlp if isinstance(mlp, Mlp) else None, None
        if isinstance(mlp, RoutedMlp):
            description = self._config.experts[index]
            gains["experts"], experts, size = _smoothed_experts(mlp, description)
            gains |= _router_gains(mlp)
            options |= {"experts": asdict(description), "expert_hadamard": size}
            dense = mlp.shared and replace(mlp.shared, gain=mlp.shared.gain * mlp.gain)
        if dense:
            gains["mlp"], inner, inner_rewrites = self._mlp(dense)
            linears, rewrites = linears | inner, rewrites | inner_rewrites
            if self._config.layer_norm:  # for calibration to set
                gains["down"] = torch.ones(dense.down.shape[1])
        if extra := extras.embedding_gate:
            unweighted, gate = torch.ones(self._config.hidden_size), Affine(extra.gate)
            gains["extra"], inputs, (linears["extra_gate"],) = _smoothed(unweighted, gate)
            linears["extra_out"] = Affine(transformed(extra.out, self.hadamard))
            gains["after_extra"] = extra.norm
            rewrites["extra_gate"] = Rewrite(inputs)
            rewrites["extra_out"] = Rewrite(ChannelMap(hadamard=self.hadamard))
        if following:
            row, values = self._mixer_input(index + 1, following)
            gains["next"], inputs, (linears["next"],) = _smoothed(following.norm.weight, row)
            rewrites["next"] = Rewrite(inputs, values)
        if extras.residual_gain is not None:
            gains["stream"] = torch.full((self._config.hidden_size,), extras.residual_gain)
        norms = {"after_out": extras.attention_post_norm, "after_down": extras.mlp_post_norm}
        norms |= {"skip_out": extras.attention_skip_norm, "skip_down": extras.mlp_skip_norm}
        gains |= {name: norm for name, norm in norms.items() if norm is not None}
        kind = f"{self._kind}layer"
        return Piece(kind, linears, options, gains=gains, rewrites=rewrites, experts=experts)

    def _mlp(self, mlp: Mlp) -> tuple[Tensor, dict[str, Affine], dict[str, Rewrite]]:
        """The gain before it, and its linear layers. A scale passes through a gate alone."""
        up = Affine(mlp.up, mlp.up_bias)
        if mlp.gate is None:
            gain, inputs, (up,) = _smoothed(mlp.norm.weight, up)
            linears, rewrites = {"up": up}, {"up": Rewrite(inputs)}
            inner = ChannelMap(mlp.gain, self.hadamard)
        else:
            scale = _inner_scale(mlp.gate.weight, mlp.up, mlp.down, mlp.norm.weight)
            gain, inputs, (gate, up) = _smoothed(mlp.norm.weight, mlp.gate, up)
            up.weight.mul_(scale.float()[:, None])
            up = Affine(up.weight, None if up.bias is None else up.bias * scale.float())
            linears = {"gate": gate, "up": up}
            rewrites = {"gate": Rewrite(inputs), "up": Rewrite(inputs, ChannelMap(scale))}
            inner = ChannelMap(mlp.gain / scale, self.hadamard)
        linears["down"] = Affine(transformed(mlp.down, inner.hadamard, inner.scale), mlp.down_bias)
        return gain, linears, rewrites | {"down": Rewrite(inner)}

    def head(self, linear: Affine, norm: Affine) -> Piece:
        cap = self._config.logit_cap
        return self._projection(linear, norm, {"cap": cap} if cap else {}, ChannelMap())

    def _projection(
        self, linear: Affine, norm: Affine, options: dict[str, float], outputs: ChannelMap
    ) -> Piece:
        """`outputs` is what has been done to those of `linear`."""
        gain, inputs, (project,) = _smoothed(norm.weight, linear)
        return Piece(
            f"{self._kind}projection",
            {"project": project},
            {"eps": self._config.norm_eps} | options,
            gains={"project": gain},
            rewrites={"project": Rewrite(inputs, outputs)},
        )

    def _mixer_input(self, index: int, source: LayerInput) -> tuple[Affine, ChannelMap]:
        """`fused_input`, and the transform that it has for any values, which are its last rows."""
        layer, size = self._config.layers[index], self._value_hadamard(index)
        if isinstance(source, RecurrentInput) or source.value is None or not size:
            return fused_input(layer, source), ChannelMap()
        weight, bias = source.value
        bias = None if bias is None else transformed(bias[None], size)[0]
        row = fused_input(layer, replace(source, value=Affine(transformed(weight.T, size).T, bias)))
        return row, ChannelMap(hadamard=size, first=len(row.weight) - len(weight))

    def _value_hadamard(self, index: int) -> int:
        """The size of a transform of each head's values, which `out` undoes at no run-time cost.

        It would not pass through a gate or a recurrence. Those layers get 0, and a gain instead. So
        do an encoder's, whose gains are then calibrated.
        """
        layer = self._config.layers[index]
        if not isinstance(layer, AttentionLayer) or layer.gates or self._config.layer_norm:
            return 0
        return layer.heads.size & -layer.heads.size  # the largest power of 2 that divides it


def _smoothed_experts(mlp: RoutedMlp, description: Experts) -> tuple[Tensor, LazyExperts, int]:
    """The gain before them, the experts, and the size of their two Hadamard transforms.

    All share the gain, so it follows from the norm alone. MXFP4 weights are left as they are.
    """
    if mlp.experts.is_mxfp4:
        return mlp.norm, mlp.experts, 0
    gain = (mlp.norm.double().abs() ** _RUN_TIME_SHARE).float()
    rest = (mlp.norm.double() / gain).nan_to_num(0.0)

    def read(number: int) -> Expert:
        gate, up, down = mlp.experts.read(number)
        scale = torch.ones(description.size)
        if description.limit is None:  # a scale would not pass through the clamp
            scale = _inner_scale(gate.weight, up.weight, down.weight, mlp.norm).float()
        scaled = transformed(up.weight, INPUT_HADAMARD, rest).mul_(scale[:, None])
        return Expert(
            Affine(transformed(gate.weight, INPUT_HADAMARD, rest), gate.bias),
            Affine(scaled, None if up.bias is None else up.bias * scale),
            Affine(transformed(down.weight, INPUT_HADAMARD, 1 / scale.double()), down.bias),
        )

    return gain, replace(mlp.experts, read=read), INPUT_HADAMARD


def _router_gains(mlp: RoutedMlp) -> dict[str, Tensor]:
    """The router and the shared expert's gate read a norm without weights, which they take in."""
    (weight, bias), zeros = mlp.router, torch.zeros(mlp.experts.count)
    router = (
        weight * (mlp.norm if mlp.router_norm is None else mlp.router_norm),
        zeros if bias is None else bias,
        zeros.clone() if mlp.choice_bias is None else mlp.choice_bias,
        zeros + mlp.expert_gains * mlp.gain,
    )
    others = {"after_experts": mlp.post_norm, "after_shared": mlp.shared_post_norm}
    others["shared"] = None if mlp.shared_gate is None else mlp.shared_gate * mlp.norm
    gains = dict(zip(ROUTER_GAINS, router, strict=True))
    return gains | {name: each for name, each in others.items() if each is not None}


def fused_input(layer: Layer, source: LayerInput) -> Affine:
    """The one linear layer that gives a token mixer its rows, such as the fused QKV."""
    if isinstance(source, RecurrentInput):
        return widened(source.project, layer.row_width)
    query, *keys_values = source.linears
    if source.gate and isinstance(layer, AttentionLayer):
        return stacked(query, widened(source.gate, layer.gate_width), *keys_values)
    return stacked(query, *keys_values)


def _layer_options(config: TextConfig, hadamard: int) -> dict[str, Any]:
    return {"eps": config.norm_eps, "activation": config.activation, "hadamard": hadamard}


def _inner_scale(gate: Tensor, up: Tensor, down: Tensor, norm: Tensor | float = 1.0) -> Tensor:
    """A factor for each of an MLP's inner channels, to multiply `up` by and divide `down` by.

    An inner channel tends to be as large as its gate and up rows. Moving half of that size, on a
    log scale, into `down` evens out both the activations and the weights.
    """
    sizes = _row_norms(gate, norm) * _row_norms(up, norm)
    return _near_one((_column_norms(down) / sizes).sqrt())


def _smoothed(norm: Tensor, *linears: Affine) -> tuple[Tensor, ChannelMap, list[Affine]]:
    """The gain that replaces a norm's weights, the map of the layers' inputs, and those layers."""
    columns = torch.stack([_column_norms(linear.weight) for linear in linears]).norm(dim=0)
    gain = (norm.double().abs() ** _RUN_TIME_SHARE * _near_one(columns.sqrt())).float()
    rest = (norm.double() / gain).nan_to_num(0.0)
    readers = [Affine(transformed(w, INPUT_HADAMARD, rest), bias) for w, bias in linears]
    return gain, ChannelMap(rest, INPUT_HADAMARD), readers


def _near_one(scale: Tensor) -> Tensor:
    scale = scale.nan_to_num(1.0, 1.0)
    return (scale / scale.median().clamp(min=1e-30)).clamp(1 / 64, 64)


def _slices(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.split(max(_VALUES_AT_ONCE // weight.shape[1], 1))


def transformed(weight: Tensor, size: int, scale: Tensor | float = 1.0) -> Tensor:
    """Multiply the columns by `scale`, and apply a Hadamard transform to each run of them."""
    out, matrix = torch.empty(weight.shape), hadamard_matrix(weight.shape[1], size).double()
    for source, target in zip(_slices(weight), _slices(out), strict=True):
        runs = source.double().mul_(scale).reshape(-1, len(matrix))
        target.copy_((runs @ matrix).view(target.shape))
    return out


def _column_norms(weight: Tensor) -> Tensor:
    squares = [rows.double().square_().sum(0) for rows in _slices(weight)]
    return torch.stack(squares).sum(0).sqrt()


def _row_norms(weight: Tensor, scale: Tensor | float) -> Tensor:
    return torch.cat([rows.double().mul_(scale).norm(dim=1) for rows in _slices(weight)])
