"""The known-answer test by which an engine proves its arithmetic as it starts.

Each check runs one kind of kernel on fixed numbers, and its result must have the recorded digest,
which is the same on every CPU. A model runs only the checks of kernels that it has compiled anyway.
"""

import hashlib
import logging
import secrets
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.core.bundle import BackendName, Bundle, Kernels
from kvrelay.core.cache_layout import KVDType
from kvrelay.core.config import TextConfig
from kvrelay.core.layers import (
    ROUTER_GAINS,
    AttentionLayer,
    ConvLayer,
    DeltaNetLayer,
    Experts,
    Heads,
    RecurrentLayer,
)
from kvrelay.kernels import cpu, elementary
from kvrelay.kernels.attention import Attention, AttentionKernel, Run
from kvrelay.kernels.isa import ISA
from kvrelay.kernels.low_rank import LowRank
from kvrelay.kernels.packed import GROUP, NR, PackedMatrix
from kvrelay.kernels.packed_experts import EXPERT_PANELS, PackedExperts, expert_tensors
from kvrelay.kernels.program import Workspace
from kvrelay.kernels.recurrence import Recurrence, RecurrentWeights, StateRun, table_shapes
from kvrelay.kernels.threads import run_in_turn
from kvrelay.kv.pool import KVPool
from kvrelay.models.backend import Backend
from kvrelay.models.rotation import rotate_exactly

log = logging.getLogger(__name__)

Results = Iterator[Tensor | NDArray[Any]]

_WIDTH = 128
_ROW_COUNTS = (*range(1, 9), 27)  # each height of a tile, and enough tiles to widen a panel
# For each check, the digest on a CPU with fused multiply-add, and that on one without.
KNOWN_ANSWERS = {
    "functions": ("802142ebd5ed", "5fbc66a7ccf1"),
    "matmul": ("d091b753c4db", "dc061dab2eda"),
    "experts": ("1cb5ad764b3c", "ee3210bb6679"),
    "int8 attention": ("14da59a45755", "aecf5b8f1c9f"),
    "float16 attention": ("1810b7be240d", "98d77012394f"),
    "two-way attention": ("bd651f2e1041", "ffec1877335e"),
    "DeltaNet": ("425d145b8b95", "bab18b124150"),
    "convolution": ("0cbff5668725", "48027114106a"),
}


class Arithmetic(NamedTuple):
    """What an engine computes with. `failure` says why it failed its self-test, if it did."""

    numerics: str
    failure: str = ""
    instruction_set: str = ISA.name


def tested_arithmetic(bundle: Bundle, backend: Backend, kv_dtype: KVDType | None) -> Arithmetic:
    """Call it once the backend has loaded its pieces. An encoder has no `kv_dtype`."""
    numerics = f"{backend.numerics} weights-{bundle.stored_weights}"
    numerics += f" kv-{kv_dtype}" if kv_dtype else ""
    column = 0 if cpu.has_fma() else 1
    wrong = [it for it in _checks(bundle, kv_dtype) if answer(it) != KNOWN_ANSWERS[it][column]]
    if not wrong:
        return Arithmetic(numerics)
    failure = (
        f"the known-answer test got other bits from {', '.join(wrong)}, with the {ISA.name} "
        f"kernels on {cpu.host_type()}"
    )
    log.error("Answers from this process cannot be repeated elsewhere: %s", failure)
    return Arithmetic(f"{numerics} unproven-{secrets.token_hex(4)}", failure)


def _checks(bundle: Bundle, kv_dtype: KVDType | None) -> list[str]:
    text, is_quantized = bundle.config.text, bundle.backend is BackendName.EXECUTORCH
    kinds = {type(layer) for layer in text.layers}
    is_native = is_quantized and bundle.kernels is Kernels.NATIVE
    wanted = {
        "functions": True,
        "matmul": is_native,
        "experts": is_native and bool(text.experts),
        f"{kv_dtype} attention": bool(kv_dtype),
        "two-way attention": is_quantized and not kv_dtype,
        "DeltaNet": DeltaNetLayer in kinds,
        "convolution": ConvLayer in kinds,
    }
    return [name for name, is_wanted in wanted.items() if is_wanted]


@cache
def answer(check: str) -> str:
    digest = hashlib.sha256()
    for result in _CHECKS[check]():
        digest.update(np.asarray(result).tobytes())
    return digest.hexdigest()[:12]


def _bytes(*shape: int, seed: int = 0) -> NDArray[np.uint8]:
    """From a hash, since a library's random numbers can change with its version."""
    data = hashlib.shake_128(f"{shape} {seed}".encode()).digest(int(np.prod(shape)))
    return np.frombuffer(data, np.uint8).reshape(shape).copy()


def _floats(*shape: int, seed: int = 0) -> Tensor:
    """Between -2 and 2."""
    whole = _bytes(*shape, 4, seed=seed).view("<i4")[..., 0]
    return torch.from_numpy(whole.astype(np.float32) * np.float32(2.0**-30))


def _matrix(seed: int) -> PackedMatrix:
    """Its panels have four and eight bits in turn."""
    bits, codes = (
        np.resize(np.array([4, 8], np.uint8), _WIDTH // NR),
        _bytes(_WIDTH, _WIDTH, seed=seed),
    )
    codes[np.repeat(bits, NR) == 4] &= 15
    scale, bias = _floats(2, _WIDTH, seed=seed)
    groups = _bytes(_WIDTH, _WIDTH // GROUP, seed=seed)
    return PackedMatrix.pack(codes, groups, bits, scale / 1024, bias)


def _functions() -> Results:
    """What runs beside the kernels: sampling, RoPE's tables, pooling and a tower's outer norms."""
    from kvrelay.kernels.floats import linear, softmax_weights

    rows = _floats(5, 1003).numpy()
    yield from softmax_weights(rows[0], 4.0)
    yield from (linear(rows, rows), rows.mean(1), rows.sum(0), rows[0].cumsum(dtype=np.float64))
    yield elementary.cosines_and_sines(1e5 * elementary.inverse_powers(1e4, 32)[None])
    yield elementary.erf(rows[0].astype(np.float64))
    yield rotate_exactly(_floats(3, 96))


def _matmul() -> Results:
    """With a norm, an activation and a Hadamard transform, and an adapter on every other row."""
    from kvrelay.kernels.builder import ProgramBuilder
    from kvrelay.kernels.lent import LendingBuilder, LentMatmul

    adapter = {"": LowRank(_floats(6, _WIDTH), _floats(_WIDTH, 6))}
    workspace = Workspace(run_in_turn, 1)
    ops = ProgramBuilder({"": _matrix(0)}, {"": _floats(_WIDTH)}, workspace, [adapter])
    x = ops.hadamard(ops.gain(ops.norm(ops.input(_WIDTH), 1e-5, layer_norm=True), ""), 64)
    program = ops.finish(ops.norm(ops.activation(ops.matmul(x, ""), "gelu"), 1e-5))
    for count in _ROW_COUNTS:
        yield from program(_floats(count, _WIDTH), adapters=np.arange(count) % 2)
    # What goes around a vision tower's matmuls.
    identity = LentMatmul(lambda whole: [whole.clone()], _WIDTH, _floats(_WIDTH), max_rows=8)
    ops = LendingBuilder({"": identity}, {}, workspace)
    yield from ops.finish(ops.matmul(ops.input(_WIDTH), ""))(_floats(8, _WIDTH))


def _experts() -> Results:
    from kvrelay.kernels.builder import ProgramBuilder

    experts = Experts(3, 2, _WIDTH)
    router = _floats(3, _WIDTH) / 8, *(_floats(3, seed=seed) for seed in range(3))
    gains, workspace = dict(zip(ROUTER_GAINS, router, strict=True)), Workspace(run_in_turn, 1)
    for is_mxfp4 in False, True:
        matrices = [[_matrix(3 * number + part) for part in range(3)] for number in range(3)]
        parts = list(expert_tensors(matrices, is_mxfp4))
        panels = torch.cat([each for name, each in parts if name == EXPERT_PANELS])
        packed = PackedExperts.from_tensors(dict(parts) | {EXPERT_PANELS: panels})
        ops = ProgramBuilder({}, gains, workspace, experts=packed)
        x = ops.input(_WIDTH)
        program = ops.finish(ops.experts(ops.norm(x, 1e-5), x, experts, "silu", 64))
        for count in _ROW_COUNTS:
            yield from program(_floats(count, _WIDTH))


def _attention(dtype: KVDType) -> Results:
    """Two spans of keys, and tiles of every height."""
    heads, count, kernel = Heads(7, 1, 40), 530, AttentionKernel(dtype, run_in_turn)
    rope = elementary.cosines_and_sines(np.arange(count)[:, None] / np.arange(1.0, 21))
    runs = [Run(range(9), 0, count)]
    attention = Attention(heads, kernel.storage(heads, 9), runs, kernel, rope.astype(np.float32))
    yield attention.store_and_attend(_floats(count, 9 * heads.size))


def _two_way_attention() -> Results:
    from kvrelay.kernels.text_attention import TextAttention, bias_table, query_blocks

    layer = AttentionLayer(Heads(2, 1, 32), 0, None, 100, two_way=True)
    attention = TextAttention(layer, bias_table(layer, 150, None), None, 0, 150, run_in_turn, 1)
    yield attention(_floats(153, layer.row_width), query_blocks([3, 150], 153)[0], None)


def _recurrence(layer: RecurrentLayer) -> Results:
    text = TextConfig(64, 10, 100, 1e-6, (layer, AttentionLayer(Heads(4, 4, 64), 64, None)))
    tables = {name: _floats(*shape).abs() for name, shape in table_shapes(layer).items()}
    pool = KVPool(text.cache, blocks := text.cache.state_blocks)
    runs: Sequence[StateRun] = [StateRun(range(blocks), 20)]
    recurrence = Recurrence(text, pool.layout, pool.data, runs, run_in_turn)
    yield recurrence.mix(_floats(20, layer.row_width), RecurrentWeights(text, 0, **tables))


_CHECKS: dict[str, Callable[[], Results]] = {
    "functions": _functions,
    "matmul": _matmul,
    "experts": _experts,
    **{f"{dtype} attention": partial(_attention, dtype) for dtype in KVDType},
    "two-way attention": _two_way_attention,
    "DeltaNet": partial(_recurrence, DeltaNetLayer(1, 2, 32, 32, 4, 64)),
    "convolution": partial(_recurrence, ConvLayer(64, 3, 64)),
}
