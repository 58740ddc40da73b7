"""The stream stays as it is, and each linear layer's input is evened out just before it.

A norm's weights span orders of magnitude, and the small ones hold down the stream's huge channels.
Folded into the next matrix, they would leave both it and its input with outliers. So most of each
weight is applied at run time, as a gain, and the channels are then mixed in blocks by a Hadamard
matrix whose inverse is folded in. No calibration data is needed. Sums are taken in float64, so
that exports on different machines give the same weights.
"""

import torch
from torch import Tensor

from kvrelay.core.config import TextConfig
from kvrelay.core.layers import AttentionLayer
from kvrelay.models.decoder_weights import Extras, LayerInput, Mlp, RecurrentInput
from kvrelay.models.folding import stacked, widened
from kvrelay.models.modules.balanced import MIX_WIDTH
from kvrelay.models.modules.base import mixer_for
from kvrelay.models.pieces import Affine, Piece

# The share of a norm's weight, on a log scale, that is applied at run time. 1 is best if a channel
# is as large as its weight is small, and 1/2 if all channels are alike.
_RUN_TIME_SHARE = 0.75
_ROWS_AT_ONCE = 512  # bounds the float64 copies of a large matrix


class BalancedRecipe:
    def __init__(self, config: TextConfig) -> None:
        self._config = config
        self._options = {"eps": config.norm_eps}

    def stream(self, embeddings: Tensor) -> Tensor:
        return embeddings

    def opening(self, index: int, source: LayerInput) -> Piece:
        return self._projection(self._row(index, source), source.norm, {})

    def head(self, linear: Affine, norm: Affine) -> Piece:
        cap = self._config.logit_cap
        return self._projection(linear, norm, {"cap": cap} if cap else {})

    def block(
        self, index: int, out: Affine, mlp: Mlp, extras: Extras, following: LayerInput | None
    ) -> Piece:
        linears, gains = _mlp(mlp)
        if (mixer := self._head_mixer(index)) is not None:
            linears["out"] = Affine(_mixed(out.weight, mixer), out.bias)
        else:
            norm = extras.result_norm
            norm = torch.ones(out.weight.shape[1]) if norm is None else norm
            gains["out"], (linears["out"],) = _reading(norm, out)
        if following:
            row = self._row(index + 1, following)
            gains["next"], (linears["next"],) = _reading(following.norm.weight, row)
        if extra := extras.embedding_gate:
            unweighted = torch.ones(self._config.hidden_size)
            gains["extra"], (linears["extra_gate"],) = _reading(unweighted, Affine(extra.gate))
            linears["extra_out"] = Affine(_mixed(extra.out, _mixer(extra.out.shape[1])))
            gains["after_extra"] = extra.norm
        if extras.stream_gain is not None:
            gains["stream"] = torch.full((self._config.hidden_size,), extras.stream_gain)
        post_norms = {"after_out": extras.attention_post_norm, "after_down": extras.mlp_post_norm}
        gains |= {name: norm for name, norm in post_norms.items() if norm is not None}
        options = self._options | {"activation": self._config.activation}
        return Piece("balanced_block", linears, options, gains=gains)

    def _projection(self, linear: Affine, norm: Affine, options: dict[str, float]) -> Piece:
        gain, (project,) = _reading(norm.weight, linear)
        options = self._options | options
        return Piece("balanced_projection", {"project": project}, options, gains={"project": gain})

    def _row(self, index: int, source: LayerInput) -> Affine:
        """What gives the layer's kernel its rows."""
        layer = self._config.layers[index]
        if isinstance(source, RecurrentInput):
            return widened(source.project, layer.row_width)
        first = [source.query]
        if source.gate and isinstance(layer, AttentionLayer):
            first.append(widened(source.gate, layer.gate_width))
        if source.key is None or source.value is None:
            return stacked(*first)
        weight, bias = source.value
        if (mixer := self._head_mixer(index)) is not None:
            weight = _mixed(weight.T, mixer).T
            bias = None if bias is None else _mixed(bias[None], mixer)[0]
        return stacked(*first, source.key, Affine(weight, bias))

    def _head_mixer(self, index: int) -> Tensor | None:
        """Mixes each head's values, and `out` undoes it, which costs nothing to run.

        That would not pass through a gate, so other layers' results are mixed at run time.
        """
        layer = self._config.layers[index]
        if not isinstance(layer, AttentionLayer) or layer.gates:
            return None
        return mixer_for(layer.heads.size, layer.heads.size & -layer.heads.size)


def _mlp(mlp: Mlp) -> tuple[dict[str, Affine], dict[str, Tensor]]:
    """An inner channel tends to be as large as its gate and up rows. `down` takes half of that."""
    norm = mlp.norm.weight
    sizes = _row_norms(mlp.gate.weight, norm) * _row_norms(mlp.up, norm)
    inner = _near_one((_column_norms(mlp.down) / sizes).sqrt())
    gain, (gate, up) = _reading(norm, mlp.gate, Affine(mlp.up))
    up.weight.mul_(inner.float()[:, None])
    down = _mixed(mlp.down, _mixer(len(inner)), mlp.gain / inner)
    return {"gate": gate, "up": up, "down": Affine(down)}, {"mlp": gain}


def _reading(norm: Tensor, *linears: Affine) -> tuple[Tensor, list[Affine]]:
    """The gain that takes the place of a norm's weights, and the layers that read the result."""
    columns = torch.stack([_column_norms(linear.weight) for linear in linears]).norm(dim=0)
    gain = (norm.double().abs() ** _RUN_TIME_SHARE * _near_one(columns.sqrt())).float()
    rest, mixer = (norm.double() / gain).nan_to_num(0.0), _mixer(len(norm))
    return gain, [Affine(_mixed(weight, mixer, rest), bias) for weight, bias in linears]


def _near_one(scale: Tensor) -> Tensor:
    scale = scale.nan_to_num(1.0, 1.0)
    return (scale / scale.median().clamp(min=1e-30)).clamp(1 / 64, 64)


def _mixer(width: int) -> Tensor:
    return mixer_for(width, MIX_WIDTH)


def _mixed(weight: Tensor, mixer: Tensor, scale: Tensor | float = 1.0) -> Tensor:
    """The columns times `scale`, and then mixed block by block."""
    out, mixer = torch.empty(weight.shape), mixer.double()
    for source, target in zip(weight.split(_ROWS_AT_ONCE), out.split(_ROWS_AT_ONCE), strict=True):
        blocks = (source.double() * scale).reshape(-1, len(mixer))
        target.copy_((blocks @ mixer).view(target.shape))
    return out


def _column_norms(weight: Tensor) -> Tensor:
    squares = [rows.double().square().sum(0) for rows in weight.split(_ROWS_AT_ONCE)]
    return torch.stack(squares).sum(0).sqrt()


def _row_norms(weight: Tensor, scale: Tensor) -> Tensor:
    return torch.cat([(rows.double() * scale).norm(dim=1) for rows in weight.split(_ROWS_AT_ONCE)])
