"""What one layer of a decoder is, in the same words for every family.

A field added here needs a default under which nothing changes: stored configs leave such values
out, which is what keeps the fingerprints of existing models as they are.
"""

from dataclasses import dataclass

from kvrelay.core.errors import ModelError

MAX_LAYERS = 4096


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
class RopeScaling:
    """Llama 3's stretching of the slow rotary frequencies."""

    factor: float
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_context: int = 8192


@dataclass(frozen=True)
class Yarn:
    """Stretches the waves that turn under `slow` times in the original context.

    It keeps those that turn over `fast` times, and blends between. With `whole`, the blend
    begins and ends on whole channels.
    """

    factor: float
    original_context: int
    fast: float
    slow: float
    whole: bool


@dataclass(frozen=True)
class LongRope:
    """A stretch for each frequency: `long` if the exported context passes the original one."""

    short: tuple[float, ...]
    long: tuple[float, ...]
    original_context: int


@dataclass(frozen=True)
class Rotary:
    """A table of the angles by which each position turns queries and keys.

    It covers a head's first `channels`, or all of them, and multiplies those by `gain`. Every
    frequency is divided by `slowdown`, and the slowest `still` of them are zero.
    """

    theta: float
    scaling: RopeScaling | Yarn | LongRope | None = None
    channels: int | None = None
    gain: float = 1.0
    slowdown: float = 1.0
    still: int = 0


@dataclass(frozen=True)
class QueryGrowth:
    """Queries are multiplied by 1 + rate * ln(1 + position // period)."""

    rate: float
    period: int


@dataclass(frozen=True)
class AttentionLayer:
    """Attends to the positions so far, and then runs an MLP."""

    heads: Heads
    mlp_size: int
    rotary: Rotary | None
    window: int | None = None  # how many positions a query sees, its own included
    score_scale: float | None = None  # in place of 1 / sqrt(head size)
    query_growth: QueryGrowth | None = None
    qk_norm: bool = False  # an RMSNorm on each head's queries and keys, before they are turned
    value_norm: bool = False  # and one without weights on its values
    key_bias: bool = False
    kv_from: int | None = None  # an earlier layer, whose KV this one reads and keeps none

    def __post_init__(self) -> None:
        if self.window is not None and self.window < 1:
            raise ModelError(f"sliding_window={self.window} is not supported; it must be positive")
        if self.rotary is None:
            return
        channels = self.heads.size if self.rotary.channels is None else self.rotary.channels
        if channels % 2 or not 0 < channels <= self.heads.size:
            raise ModelError(f"RoPE cannot turn {channels} of a head's {self.heads.size} channels")
        scaling = self.rotary.scaling
        for factors in (scaling.short, scaling.long) if isinstance(scaling, LongRope) else ():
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


Layer = AttentionLayer | CrossAttentionLayer


def layer_count(count: int) -> int:
    """Check a file's number before that many descriptions are made."""
    if count > MAX_LAYERS:
        raise ModelError(f"the model has {count} layers; the limit is {MAX_LAYERS}")
    return count
