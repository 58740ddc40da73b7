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
class Rotary:
    """A table of the angles by which each position turns queries and keys."""

    theta: float
    scaling: RopeScaling | None = None


@dataclass(frozen=True)
class AttentionLayer:
    """Attends to the positions so far, and then runs an MLP. It keeps KV for each position."""

    heads: Heads
    mlp_size: int
    rotary: Rotary | None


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
