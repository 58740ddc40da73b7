"""Reads experts one at a time, from the layouts in which checkpoints store them."""

from kvrelay.core.layers import Experts
from kvrelay.models.checkpoints.checkpoint import Checkpoint
from kvrelay.models.pieces import Affine, Expert, LazyExperts


def stacked_experts(
    checkpoint: Checkpoint, gate_up: str, down: str, experts: Experts, hidden: int
) -> LazyExperts:
    """From tensors of [experts, 2 * size, hidden], with gate first, and [experts, hidden, size]."""
    first = checkpoint.stack(gate_up, experts.count, 2 * experts.size, hidden)
    last = checkpoint.stack(down, experts.count, hidden, experts.size)

    def read(number: int) -> Expert:
        gate, up = first(number).chunk(2)
        return Expert(Affine(gate), Affine(up), Affine(last(number)))

    return LazyExperts(experts.count, read, all(map(checkpoint.is_mxfp4, (gate_up, down))))
