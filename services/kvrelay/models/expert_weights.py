"""Reads experts one at a time, from the layouts in which checkpoints store them.

`module` is the name under which a layer keeps its `experts`. Every tensor's name and shape is
checked at once, and its values are read later.
"""

from collections.abc import Callable

from torch import Tensor

from kvrelay.core.errors import ModelError
from kvrelay.core.layers import Experts
from kvrelay.models.checkpoints.checkpoint import ALL_ROWS, Checkpoint
from kvrelay.models.pieces import Affine, Expert, LazyExperts

# Gate and up in one tensor, and down: as transformers 5 holds them, and as Granite is published.
_STACKED = (
    ("experts.gate_up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
)
# Gate, up and down of each expert: most families' names, and Mixtral's and LFM's.
_SEPARATE = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


def gated_experts(
    checkpoint: Checkpoint, module: str, experts: Experts, hidden: int
) -> LazyExperts:
    """Experts without biases, in whichever layout the checkpoint has them."""
    for gate_up, down in _STACKED:
        if f"{module}.{gate_up}" in checkpoint.names():
            return _stacked(checkpoint, f"{module}.{gate_up}", f"{module}.{down}", experts, hidden)
    for linears in _SEPARATE:
        if f"{module}.experts.0.{linears[0]}.weight" in checkpoint.names():
            return _separate(checkpoint, f"{module}.experts", linears, experts, hidden)
    raise ModelError(
        f"the config gives {module} experts, but the checkpoint has no tensor named "
        f"{module}.experts.gate_up_proj, and none for each expert"
    )


def interleaved_experts(
    checkpoint: Checkpoint, module: str, experts: Experts, hidden: int
) -> LazyExperts:
    """gpt-oss's: [experts, inputs, outputs] with biases, where gate and up take turns."""
    count, size = experts.count, experts.size
    gate_up, down = (f"{module}.{name}" for name in _STACKED[0])
    first = _matrices(checkpoint, gate_up, (count, 2 * size, hidden), transposed=True)
    last = _matrices(checkpoint, down, (count, hidden, size), transposed=True)
    first_bias = checkpoint.stack(f"{gate_up}_bias", count, 2 * size)
    last_bias = checkpoint.stack(f"{down}_bias", count, hidden)

    def read(number: int) -> Expert:
        both = first(number), first_bias(number)
        gate, up = (Affine(*(each[turn::2].contiguous() for each in both)) for turn in (0, 1))
        return Expert(gate, up, Affine(last(number).contiguous(), last_bias(number)))

    return LazyExperts(count, read, all(map(checkpoint.is_mxfp4, (gate_up, down))))


def _stacked(
    checkpoint: Checkpoint, gate_up: str, down: str, experts: Experts, hidden: int
) -> LazyExperts:
    """[experts, 2 * size, hidden] with gate first, and [experts, hidden, size].

    Qwen3-VL is published with both transposed. Either can be square, but never both.
    """
    count, size = experts.count, experts.size
    shapes = [checkpoint.shape(name) for name in (gate_up, down) if name in checkpoint.names()]
    transposed = shapes == [(count, hidden, 2 * size), (count, size, hidden)]
    first = _matrices(checkpoint, gate_up, (count, 2 * size, hidden), transposed)
    last = _matrices(checkpoint, down, (count, hidden, size), transposed)

    def read(number: int) -> Expert:
        return Expert(*(Affine(it.contiguous()) for it in (*first(number).chunk(2), last(number))))

    return LazyExperts(count, read, all(map(checkpoint.is_mxfp4, (gate_up, down))))


def _matrices(
    checkpoint: Checkpoint, name: str, shape: tuple[int, int, int], transposed: bool
) -> Callable[[int], Tensor]:
    """Reads one expert's [outputs, inputs]. `shape` is [experts, outputs, inputs]."""
    count, outputs, inputs = shape
    if not transposed:
        return checkpoint.stack(name, *shape)
    read = checkpoint.stack(name, count, inputs, outputs)
    return lambda number: read(number).T


def _separate(
    checkpoint: Checkpoint, name: str, linears: tuple[str, ...], experts: Experts, hidden: int
) -> LazyExperts:
    shapes = (experts.size, hidden), (experts.size, hidden), (hidden, experts.size)
    names = [[f"{name}.{i}.{each}.weight" for each in linears] for i in range(experts.count)]
    matrices = [
        [checkpoint.matrix(each, *shape) for each, shape in zip(own, shapes, strict=True)]
        for own in names
    ]

    def read(number: int) -> Expert:
        return Expert(*(Affine(each.read(ALL_ROWS)) for each in matrices[number]))

    return LazyExperts(len(names), read, all(checkpoint.is_mxfp4(n) for own in names for n in own))
