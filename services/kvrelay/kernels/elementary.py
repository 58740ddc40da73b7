"""Elementary functions, mostly in float64, that give the same bits on every CPU.

libm and NumPy choose their code by the CPU, and its last bit differs. These use only what IEEE 754
defines exactly, one NumPy call at a time so that no compiler fuses two, or else decimal arithmetic.
"""

import math
from collections.abc import Sequence
from decimal import Context, Decimal
from functools import cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

Doubles = NDArray[np.float64]

_DECIMAL = Context(prec=20)
_LN_2 = 0.6931471805599453
# Pi / 2 in two parts. The first has 28 bits, so its product with under 2^25 turns is exact.
_QUARTER_TURN = 1.570796325802803, 9.920935796805404e-10
_EXP = [1 / math.factorial(n) for n in range(13)]
_COS, _SIN = ([(-1) ** n / math.factorial(2 * n + odd) for n in range(8)] for odd in (0, 1))
# Abramowitz and Stegun's 7.1.26, good to 1.5e-7.
_ERF_RATE = 0.3275911
_ERF = 0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429


def log(x: float) -> float:
    return float(_DECIMAL.ln(Decimal(x)))


@cache
def inverse_powers(base: float, count: int) -> Doubles:
    """base^(-i / count) for each i below `count`: RoPE's frequencies. Do not change the result."""
    step = _DECIMAL.divide(_DECIMAL.ln(Decimal(base)), -count)
    return np.array([float(_DECIMAL.exp(_DECIMAL.multiply(step, i))) for i in range(count)])


def exp(x: ArrayLike) -> Doubles:
    """Its argument is held within ±700, so the result is neither 0 nor infinite."""
    held = np.clip(np.asarray(x, np.float64), -700, 700)
    whole = np.nan_to_num(np.rint(held / _LN_2))
    return np.ldexp(_polynomial(_EXP, held - whole * _LN_2), whole.astype(np.int32))


def sigmoid(x: Doubles) -> Doubles:
    return 1 / (1 + exp(-x))


def tanh(x: Doubles) -> Doubles:
    return 2 * sigmoid(2 * x) - 1


def erf(x: Doubles) -> Doubles:
    return np.copysign(1 - _polynomial(_ERF, 1 / (1 + _ERF_RATE * np.abs(x))) * exp(-x * x), x)


def cosines_and_sines(angles: Doubles) -> Doubles:
    """[rows, 2 * n] for angles [rows, n], of up to 50 million radians."""
    turns = np.rint(angles / (math.pi / 2))
    rest = angles - turns * _QUARTER_TURN[0] - turns * _QUARTER_TURN[1]
    square, quadrant = rest * rest, turns.astype(np.int64) & 3
    cos, sin = _polynomial(_COS, square), _polynomial(_SIN, square) * rest
    cos, sin = np.where(quadrant & 1, -sin, cos), np.where(quadrant & 1, cos, sin)
    return np.hstack([np.where(quadrant & 2, -each, each) for each in (cos, sin)])


def standardized(rows: NDArray[np.float32], eps: float) -> NDArray[np.float32]:
    """LayerNorm without weights. NumPy sums a row in one order on every CPU, and torch does not."""
    centred = rows - rows.mean(-1, keepdims=True)
    centred /= np.sqrt(np.square(centred).mean(-1, keepdims=True) + np.float32(eps))
    return centred


def _polynomial(terms: Sequence[float], x: Doubles) -> Doubles:
    total = np.full_like(x, terms[-1])
    for term in terms[-2::-1]:
        total *= x
        total += term
    return total
