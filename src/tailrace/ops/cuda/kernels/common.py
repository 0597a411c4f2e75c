"""What several kernels share."""

from typing import TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor
"""May be None where a kernel says so, which compiles that part out."""
Scalar: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor

INF = tl.constexpr(float("inf"))
FP8_MAX = tl.constexpr(448.0)
KV_BLOCK = tl.constexpr(32)


@triton.jit
def to_fp8(values: Block) -> tuple[Block, Block]:
    """For each row: codes, and the magnitude that FP8_MAX stands for."""
    largest = tl.maximum(tl.max(tl.abs(values), 1), 1e-20)
    return (values / (largest / FP8_MAX)[:, None]).to(tl.float8e4nv), largest


@triton.jit
def kv_place(block: Block, head: Block, position: Block, HEADS: tl.constexpr) -> Block:
    """The row of a layer's keys, values or scales, which are [block, head, position in the block]."""
    return (block.to(tl.int64) * HEADS + head) * KV_BLOCK + position % KV_BLOCK
