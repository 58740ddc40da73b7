"""Descriptions of a decoder's layers, in the same words for every family.

The field names are part of the bundle format, so `stored_config.py` maps any that is renamed. A new
field needs a default under which nothing changes: stored configs leave defaults out, and bundles
that were written before the field must go on meaning the same.
"""

import math
from dataclasses import dataclass
from typing import Literal

from kvrelay.core.errors import ModelError

MAX_LAYERS = 4096
MAX_EXPERTS = 1024  # in one layer
MAX_CHOSEN_EXPERTS = 32
SIGMOID_EPS = 1e-6  # added to the sum of a sigmoid router's weights, before they are divided by it
# What a piece calls its router's matrix and bias, its bias for choosing, and each expert's gain.
ROUTER_GAINS = "router", "router_shift", "choice", "expert"
STATE_COLUMNS = 32  # a DeltaNet's matrices are stored in strips this wide
ENCODER_HEAD_STEP = 16  # an embedder's or a reranker's heads are a multiple of this wide
_ROW_STEP = 64  # the native kernels chain only rows whose width is a multiple of this


@dataclass(frozen=True)
class Heads:
    """The counts of query heads and of key-value heads, and the size of one."""

    queries: int
    kv: int
    size: int

    def __post_init__(self) -> None:
        if self.size % 8:
            raise ModelError(f"head_dim={self.size} is not supported; it must be a multiple of 8")
        if self.kv < 1 or self.queries % self.kv:
            raise ModelError(
                f"{self.queries} attention heads cannot share {self.kv} key-value heads"
            )


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3 divides the low rotary frequencies by `factor`, and keeps the high ones."""

    factor: float
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_context: int = 8192


@dataclass(frozen=True)
class Yarn:
    """YaRN (Peng et al. 2023), with transformers' names.

    A frequency that makes under `beta_slow` rotations in the original context is divided by
    `factor`. One that makes over `beta_fast` is kept, and those between are blended. With
    `truncate`, the blend begins and ends on whole channels.
    """

    factor: float
    original_context: int
    beta_fast: float
    beta_slow: float
    truncate: bool


@dataclass(frozen=True)
class LongRope:
    """LongRoPE (Ding et al. 2024): a divisor for each frequency, in two sets.

    `short_factor` is for sequences within the original context, and `long_factor` for longer ones.
    With `switches`, each sequence chooses by its own length, as in transformers. Otherwise the
    exported context chooses for all of them, which is what bundles of formats 2 to 4 compute.
    """

    short_factor: tuple[float, ...]
    long_factor: tuple[float, ...]
    original_context: int
    switches: bool = False


@dataclass(frozen=True)
class Rotary:
    """The rotary position embedding (RoPE) of a layer's queries and keys."""

    theta: float
    scaling: Llama3Scaling | Yarn | LongRope | None = None
    rotary_dim: int | None = None  # how many of a head's first channels rotate; None for all
    attention_factor: float = 1.0  # multiplies those channels
    factor: float = 1.0  # linear scaling: divides every frequency
    zero_frequencies: int = 0  # how many of the lowest frequencies are set to zero (Gemma 4)
    # Qwen's interleaved M-RoPE gives a position three ids: time, height and width. Pairs of
    # channels follow these in turn, until height and width have this many pairs each. The rest
    # follow time, so these are the last two entries of transformers' `mrope_section`.
    mrope_section: tuple[int, int] | None = None


@dataclass(frozen=True)
class QueryGrowth:
    """Llama 4's attention temperature: queries times 1 + rate * ln(1 + position // period)."""

    rate: float
    period: int


@dataclass(frozen=True)
class Experts:
    """A routed MLP: each row goes through `chosen` of `count` gated MLPs, each `size` wide inside.

    A router scores the experts, and the best scores weigh their results. If `renormalized`, those
    weights sum to 1. With a `limit`, as in gpt-oss, an expert's gate is clamped from above and its
    `up` from both sides, and 1 is added to `up`.

    A layer that has experts runs its own MLP on every row too, as a shared expert, unless its
    `mlp_size` is 0.
    """

    count: int
    chosen: int
    size: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalized: bool = True
    limit: float | None = None
    choice_bias: bool = False  # each expert has a bias that counts in choosing, but not in weighing
    scale: float = 1.0  # on the weighted sum

    def __post_init__(self) -> None:
        if not 1 <= self.count <= MAX_EXPERTS:
            raise ModelError(f"a layer has {self.count} experts; it must have 1 to {MAX_EXPERTS}")
        if not 1 <= self.chosen <= (most := min(self.count, MAX_CHOSEN_EXPERTS)):
            raise ModelError(f"a token chooses {self.chosen} experts; it must choose 1 to {most}")
        if self.size < 1:
            raise ModelError(f"an expert cannot be {self.size} channels wide")


@dataclass(frozen=True)
class AttentionLayer:
    """Attends to the positions so far, and then runs an MLP.

    A row holds its queries, any gates and padding, and then any keys and values.
    """

    heads: Heads
    mlp_size: int
    rotary: Rotary | None
    window: int | None = None  # how many positions a query sees, its own included
    score_scale: float | None = None  # in place of 1 / sqrt(head size)
    query_growth: QueryGrowth | None = None
    qk_norm: bool = False  # an RMSNorm on each head's queries and keys, before RoPE
    value_norm: bool = False  # and one without weights on its values
    key_bias: bool = False
    keys_as_values: bool = False  # one projection gives both, before their norms and RoPE
    sinks: bool = False  # each head's softmax has one more, learned score, whose value is zero
    kv_from: int | None = None  # an earlier layer, whose KV this one reads and keeps none
    gates: int = 0  # for each head, 1 or one a channel: their sigmoids multiply its result
    two_way: bool = False  # a query sees later positions too, and a window reaches as far ahead
    experts: Experts | None = None

    @property
    def gate_width(self) -> int:
        return _padded(self.heads.queries * self.gates)

    @property
    def row_width(self) -> int:
        kv = 2 * self.heads.kv * self.heads.size if self.kv_from is None else 0
        return self.result_width + self.gate_width + kv

    @property
    def result_width(self) -> int:
        return self.heads.queries * self.heads.size

    def __post_init__(self) -> None:
        if self.window is not None and self.window < 1:
            raise ModelError(f"sliding_window={self.window} is not supported; it must be positive")
        if self.gates not in (0, 1, self.heads.size):
            raise ModelError(f"a head of {self.heads.size} channels cannot have {self.gates} gates")
        if self.rotary is None:
            return
        if self.rotary.mrope_section and self.key_bias and not self.qk_norm:
            raise ModelError("M-RoPE cannot be used with a bare key bias")
        channels = self.heads.size if self.rotary.rotary_dim is None else self.rotary.rotary_dim
        if channels % 2 or not 0 < channels <= self.heads.size:
            raise ModelError(
                f"RoPE cannot rotate {channels} of a head's {self.heads.size} channels"
            )
        scaling = self.rotary.scaling
        for factors in (
            (scaling.short_factor, scaling.long_factor) if isinstance(scaling, LongRope) else ()
        ):
            if len(factors) != channels // 2:
                raise ModelError(f"LongRoPE has {len(factors)} factors, not {channels // 2}")


@dataclass(frozen=True)
class CrossAttentionLayer:
    """Attends to the sequence's images, and then runs an MLP. Text with no image skips it.

    With `causal`, text before the first image skips it too. Otherwise that text attends to all
    images and skips only the MLP, which is what bundles of format 1 compute.
    """

    heads: Heads
    mlp_size: int
    causal: bool = False

    @property
    def row_width(self) -> int:
        return (self.heads.queries + 2 * self.heads.kv) * self.heads.size

    @property
    def result_width(self) -> int:
        return self.heads.queries * self.heads.size


@dataclass(frozen=True)
class DeltaNetLayer:
    """Gated DeltaNet, and then an MLP. Each value head keeps a matrix from keys to values.

    A row holds its queries, keys and values, which go through a convolution of `taps` positions,
    a gate for each channel of the values, each head's rate of writing and of decay, and padding.
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    mlp_size: int
    experts: Experts | None = None

    def __post_init__(self) -> None:
        _require_multiple("linear_key_head_dim", self.key_size, STATE_COLUMNS // 2)
        _require_multiple("linear_value_head_dim", self.value_size, STATE_COLUMNS)
        _require_multiple("linear_num_value_heads", self.value_heads, self.key_heads)
        _require_taps(self.taps)

    @property
    def channels(self) -> int:
        """The channels that go through the convolution."""
        return 2 * self.key_heads * self.key_size + self.result_width

    @property
    def row_width(self) -> int:
        return _padded(self.channels + self.result_width + 2 * self.value_heads)

    @property
    def result_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def units(self) -> int:
        """The number of parts of its state that do not depend on one another."""
        return self.key_heads

    @property
    def state_size(self) -> int:
        return (self.taps - 1) * self.channels + self.key_size * self.result_width


@dataclass(frozen=True)
class ConvLayer:
    """A gated short convolution, and then an MLP. A row holds a, b and x, for b * conv(a * x)."""

    channels: int
    taps: int
    mlp_size: int
    experts: Experts | None = None

    def __post_init__(self) -> None:
        _require_multiple("hidden_size", self.channels, STATE_COLUMNS // 2)
        _require_taps(self.taps)

    @property
    def row_width(self) -> int:
        return 3 * self.channels

    @property
    def result_width(self) -> int:
        return self.channels

    @property
    def units(self) -> int:
        return self.channels // math.gcd(self.channels, 128)

    @property
    def state_size(self) -> int:
        return (self.taps - 1) * self.channels


# These keep a state of `state_size` floats for each sequence, however long it is, and no KV.
RecurrentLayer = DeltaNetLayer | ConvLayer
Layer = AttentionLayer | CrossAttentionLayer | RecurrentLayer


def _padded(width: int) -> int:
    return width + -width % _ROW_STEP


def _require_multiple(name: str, value: int, step: int) -> None:
    if step < 1 or value < 1 or value % step:
        raise ModelError(f"{name}={value} is not supported; it must be a multiple of {step}")


def _require_taps(taps: int) -> None:
    if taps < 2:
        raise ModelError(f"a convolution must span at least 2 positions, not {taps}")


def layer_count(count: int) -> int:
    """Check a file's number before that many descriptions are made."""
    if count > MAX_LAYERS:
        raise ModelError(f"the model has {count} layers; the limit is {MAX_LAYERS}")
    return count
