"""What the CPU's and the GPU's self-tests share: their inputs, plain attention, and the comparison.

Inputs are chosen so that every narrow type that a kernel rounds them to holds them exactly. Little rounding
is then left to allow for, and the tolerances can be far below the error of a wrong lane or a dropped tail.
"""

import hashlib
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tailrace.ops.interface import Floats

Doubles: TypeAlias = NDArray[np.float64]


class MismatchError(Exception):
    """A kernel's result is not the reference's. The message is a clause that names the kernel."""


class Expected(NamedTuple):
    """The reference's result, as [row, column], and how far a correct kernel may be from each value."""

    values: Doubles
    tolerance: Doubles

    def take(self, rows: Any) -> "Expected":
        return Expected(self.values[rows], self.tolerance[rows])

    def require(self, actual: NDArray[Any], kernel: str) -> None:
        """NaN is a mismatch, except where the reference is not finite itself."""
        is_right = (np.abs(actual - self.values) <= self.tolerance) | ~np.isfinite(self.values)
        if not is_right.all():
            first = np.unravel_index(is_right.argmin(), is_right.shape)
            raise MismatchError(
                f"{kernel} gave {actual[first]:.6g} where the reference gives {self.values[first]:.6g} "
                f"({is_right.size - is_right.sum()} of {is_right.size} values are wrong)"
            )


def random_bytes(seed: str, rows: int, columns: int) -> NDArray[np.uint8]:
    """The same on every machine. Importing numpy.random would take longer than the CPU's whole test."""
    data = bytearray(hashlib.shake_128(seed.encode()).digest(rows * columns))
    return np.frombuffer(data, np.uint8).reshape(rows, columns)


def exact_inputs(seed: str, rows: int, columns: int, largest: int, group: int) -> Floats:
    """Integers that survive quantization with a scale for each `group` columns.

    Each group holds `largest`, 0, `-largest`, 0, so its scale is known, and the other values are at most half
    as large.
    """
    half = largest // 2
    values = (random_bytes(seed, rows, columns) % (2 * half + 1)).astype(np.float32) - half
    for offset, value in enumerate((largest, 0, -largest, 0)):
        values[0::2, offset::group] = value
        values[1::2, offset + 4 * (group >= 8) :: group] = value
    return values


def attention(
    q: NDArray[Any],
    keys: NDArray[Any],
    values: NDArray[Any],
    positions: NDArray[Any],
    scale: float,
    tolerance: float,
    window: int = 0,
    sinks: Floats | None = None,
) -> Expected:
    """Causal attention for the tokens at `positions` of one sequence.

    `q` is [position, column], and `keys` and `values` are [position, head, dimension]. The tolerance is
    relative to the weighted mean of the values' magnitudes.
    """
    length, heads, head_dim = keys.shape
    queries = q[positions].reshape(len(positions), heads, -1, head_dim).astype(np.float64)
    scores = queries @ np.ascontiguousarray(keys.transpose(1, 2, 0), np.float64) * scale
    ages = positions[:, None, None, None] - np.arange(length)
    is_seen = (ages >= 0) & (ages < (window or length))
    top = scores.max(axis=-1, keepdims=True, where=is_seen, initial=-np.inf)
    weights = np.exp(scores - top, where=is_seen, out=np.zeros_like(scores))
    totals = weights.sum(axis=-1, keepdims=True)
    weights /= totals if sinks is None else totals + np.exp(sinks.reshape(heads, -1, 1) - top)
    by_head = np.ascontiguousarray(values.transpose(1, 0, 2), np.float64)
    means, magnitudes = ((weights @ each).reshape(len(positions), -1) for each in (by_head, np.abs(by_head)))
    # The second term is for weights so small that a 16-bit float keeps few of their bits.
    return Expected(means, tolerance * (magnitudes + np.abs(by_head).max() / 32))
