"""What a model computes between one token mixer (attention or a recurrence) and the next.

Each block is written once, over `Operators`. `torch_block.py` interprets them with tensors, for the
eager backend, for lowering to ExecuTorch and for int4 calibration. `kernels/builder.py` interprets
them as a native program. A block's shape follows from which named weights it is given.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

from kvrelay.core.layers import Experts

Rows = TypeVar("Rows")  # float32 [rows, width], or what stands for that

INPUT_HADAMARD = 64  # the size of the Hadamard transform that follows a gain
SHIFT = "_shift"  # ends the name of what is added after a gain


class Operators(Protocol[Rows]):
    """Each treats every row alone. `name` is that of one of the block's linear layers or gains."""

    def has_linear(self, name: str) -> bool: ...

    def has_gain(self, name: str) -> bool: ...

    def matmul(self, x: Rows, name: str) -> Rows:
        """x @ weight.T + bias. With quantized weights, each row of x is first quantized to int8.

        A row that has a LoRA adapter also gets that adapter's x @ down.T @ up.T, if it has a term
        for this linear layer.
        """

    def norm(self, x: Rows, eps: float, layer_norm: bool = False) -> Rows:
        """RMSNorm or LayerNorm, without weights: export moves those into gains and matrices."""

    def gain(self, x: Rows, name: str) -> Rows:
        """Multiply each channel by a constant."""

    def shift(self, x: Rows, name: str) -> Rows:
        """Add a constant to each channel. These are stored among the gains."""

    def hadamard(self, x: Rows, size: int) -> Rows:
        """Spread outliers over each run of gcd(width, size) channels, by an orthogonal matrix.

        `size` is a power of 2 up to 64, or 0 to leave x as it is.
        """

    def activation(self, x: Rows, name: str) -> Rows:
        """`name` is as in transformers, such as "silu"."""

    def soft_cap(self, x: Rows, cap: float) -> Rows:
        """cap * tanh(x / cap)."""

    def multiply(self, x: Rows, other: Rows) -> Rows: ...

    def add(self, x: Rows, other: Rows) -> Rows: ...

    def sigmoid_gate(self, x: Rows, by: Rows, name: str) -> Rows:
        """Multiply each row by one number: the sigmoid of the product of `by` and a gain."""

    def experts(self, x: Rows, by: Rows, experts: Experts, activation: str, hadamard: int) -> Rows:
        """The weighted sum of the results of the experts that each row of `by` chooses for x.

        The router multiplies in float32, with the gains in ROUTER_GAINS, and a tie goes to the
        lowest number. An expert is a gated MLP, with a Hadamard transform before `down`. The sum
        is taken in the order of their numbers.
        """


def projection(
    ops: Operators[Rows],
    x: Rows,
    *,
    eps: float | None = None,
    layer_norm: bool = False,
    activation: str | None = None,
    cap: float | None = None,
) -> tuple[Rows, ...]:
    """One linear layer, after a norm if `eps` is given: a first layer's QKV, or the output head."""
    if eps is not None:
        x = ops.norm(x, eps, layer_norm)
    x = ops.matmul(_smoothed(ops, x, "project"), "project")
    if activation:
        x = ops.activation(x, activation)
    return (ops.soft_cap(x, cap) if cap else x,)


def layer(
    ops: Operators[Rows],
    residual: Rows,
    mixed: Rows,
    extra: Rows | None = None,
    *,
    eps: float,
    activation: str,
    layer_norm: bool = False,
    hadamard: int = 0,
    masked: bool = False,
    experts: Mapping[str, Any] | None = None,
    expert_hadamard: int = 0,
) -> tuple[Rows, ...]:
    """The rest of a pre-norm transformer layer, given its token mixer's result.

    It returns the new residual, and the next layer's QKV if it has the linear layer `next`.
    `extra` is the token's embedding for this layer (Gemma 4). If `masked`, it is instead [rows, 1],
    and 0 for the rows that skip the MLP (Llama 3.2 Vision's cross-attention layers).

    A layer whose norms follow its additions, as BERT's do, is the same but for its skip
    connections, which carry the norm's result. They have the gains `skip_out` and `skip_down`.
    With the gain `final`, the residual that is returned has been through the model's last norm.

    `experts` has the fields of an `Experts`. The MLP, if there is one, is then the shared expert.
    """

    def normed(x: Rows, gain: str) -> Rows:
        return _smoothed(ops, ops.norm(x, eps, layer_norm), gain)

    def weighted(x: Rows, gain: str) -> Rows:
        return ops.gain(ops.norm(x, eps, layer_norm), gain) if ops.has_gain(gain) else x

    def added(x: Rows, change: Rows, linear: str) -> Rows:
        return ops.add(weighted(change, f"after_{linear}"), weighted(x, f"skip_{linear}"))

    def dense(x: Rows) -> Rows:
        return mlp(ops, normed(x, "mlp"), activation, hadamard)

    def routed(x: Rows, experts: Experts) -> Rows:
        plain = ops.norm(x, eps)
        inputs = ops.hadamard(ops.gain(ops.norm(x, eps), "experts"), expert_hadamard)
        total = ops.experts(inputs, plain, experts, activation, expert_hadamard)
        total = weighted(total, "after_experts")
        if not ops.has_linear("down"):
            return total
        shared = weighted(dense(x), "after_shared")
        shared = ops.sigmoid_gate(shared, plain, "shared") if ops.has_gain("shared") else shared
        return ops.add(shared, total)

    residual = added(residual, ops.matmul(_smoothed(ops, mixed, "out"), "out"), "out")
    change = routed(residual, Experts(**experts)) if experts else dense(residual)
    if extra is not None and masked:
        change = ops.multiply(change, extra)
    residual = added(residual, change, "down")
    if extra is not None and not masked:
        gate = ops.matmul(_smoothed(ops, residual, "extra"), "extra_gate")
        gated = ops.hadamard(ops.multiply(ops.activation(gate, activation), extra), hadamard)
        residual = added(residual, ops.matmul(gated, "extra_out"), "extra")
    if ops.has_gain("stream"):
        residual = ops.gain(residual, "stream")
    if not ops.has_linear("next"):
        return (weighted(residual, "final"),)
    return residual, ops.matmul(normed(residual, "next"), "next")


def mlp(ops: Operators[Rows], x: Rows, activation: str, hadamard: int) -> Rows:
    """down(activation(gate(x)) * up(x)) as in Shazeer 2020, or down(activation(up(x)))."""
    if ops.has_linear("gate"):
        hidden = ops.activation(ops.matmul(x, "gate"), activation)
        hidden = ops.multiply(hidden, ops.matmul(x, "up"))
    else:
        hidden = ops.activation(ops.matmul(x, "up"), activation)
    if ops.has_gain("down"):
        return ops.matmul(_smoothed(ops, hidden, "down"), "down")
    return ops.matmul(ops.hadamard(hidden, hadamard), "down")


def _smoothed(ops: Operators[Rows], x: Rows, gain: str) -> Rows:
    """Even out a matmul's input, if the recipe has folded the inverse into its weights."""
    if not ops.has_gain(gain):
        return x
    x = ops.gain(x, gain)
    x = ops.shift(x, gain + SHIFT) if ops.has_gain(gain + SHIFT) else x
    return ops.hadamard(x, INPUT_HADAMARD)


BLOCKS: Mapping[str, Callable[..., tuple[Any, ...]]] = {
    "projection": projection,
    "layer": layer,
    "matmul": projection,  # one linear layer of a vision tower's layer, as a program of its own
    # An embedder's or a reranker's. A vision tower's layers have the option `layer_norm` instead.
    "encoder_projection": partial(projection, layer_norm=True),
    "encoder_layer": partial(layer, layer_norm=True),
}


def input_widths(shapes: Mapping[str, Sequence[int]], options: Mapping[str, Any]) -> list[int]:
    """The widths of a block's inputs, from the [outputs, inputs] of its linear layers."""
    if "project" in shapes:
        return [shapes["project"][1]]
    extra = [1] if options.get("masked") else shapes.get("extra_out", ())[1:]
    return [*shapes["out"], *extra]


def is_tower_layer(options: Mapping[str, Any]) -> bool:
    """Whether a piece is of a vision tower's layers, whose matmuls are ExecuTorch programs."""
    return bool(options.get("layer_norm"))
