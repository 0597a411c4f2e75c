"""Codes in bulk: unpacked, looked up, or made into GGUF's blocks. Of two in a byte, the first is low."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]

BLOCK = 32


def rows_for(weights: int, inputs: int) -> int:
    """Rows that hold about so many weights, and whole cache lines of a tensor that is stored by input."""
    return max(weights // inputs // 128, 1) * 128


def unpack(packed: Bytes, bits: int) -> Bytes:
    """One code in each byte of the last axis."""
    if bits == 8:
        return packed
    pairs = packed.astype("<u2", order="C")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def pair_up(first: NDArray[Any], second: NDArray[Any]) -> tuple[Bytes, Bytes]:
    """Joins the low codes of two arrays' bytes, and the high codes, a whole word at a time."""
    low = np.frombuffer(b"\x0f" * first.itemsize, first.dtype)[0]
    lows, highs = first & low | (second & low) << 4, first >> 4 & low | second & ~low
    return lows.view(np.uint8), highs.view(np.uint8)


def look_up(tables: NDArray[Any], indices: NDArray[Any]) -> NDArray[Any]:
    """Each row of indices in its own row of tables."""
    out = np.empty(indices.shape, tables.dtype)
    for table, row, values in zip(tables, indices, out, strict=True):
        table.take(row, out=values, mode="wrap")  # The default mode copies `out`.
    return out


def to_blocks(codes: Bytes, bits: int, headers: list[NDArray[np.float16]], out: Bytes) -> None:
    """Fills rows of Q8_0, Q4_0 or Q4_1. `headers` are each block's scale and, for Q4_1, its minimum."""
    if bits == 8:
        body = codes ^ np.uint8(0x80)
    else:
        # A block's byte i holds its codes i and i + 16.
        halves = codes.view("<u8")
        even, odd = pair_up(halves[:, 0::2], halves[:, 1::2])
        body = (odd.astype("<u2") << 8 | even).view(np.uint8)
    # As opaque fields, whole bodies are copied in one step each.
    opaque = f"V{BLOCK * bits // 8}"
    blocks = out.view(np.dtype(",".join(["<f2"] * len(headers) + [opaque])))
    for index, field in enumerate([*headers, body.view(opaque)]):
        blocks[f"f{index}"] = field
