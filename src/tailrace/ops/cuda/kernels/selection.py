"""Top-k and top-p selection without sorting.

A token's key has its logit's bits, mapped so that they order as integers, above its inverted id. The likelier
token has the larger key, and ties go to the lowest id. The tokens above a threshold are listed, and the
cut-off is found by bisection.
"""

import triton
import triton.language as tl

from tailrace.ops.cuda.kernels.common import INF, Block, Pointer, Scalar

CHUNK = tl.constexpr(4096)
LAST_ID = tl.constexpr(2**31 - 1)
LEAST_KEY = tl.constexpr(-(2**63) + 1)
GREATEST_KEY = tl.constexpr(2**63 - 1)


@triton.jit
def _ordered(bits: Block) -> Block:
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def key_of(logit: Block, token: Block) -> Block:
    bits = tl.where(logit == 0, 0, logit.to(tl.int32, bitcast=True))  # -0 is 0
    return (_ordered(bits).to(tl.int64) << 32) | (token ^ LAST_ID).to(tl.int64)


@triton.jit
def logit_of(key: Block) -> Block:
    return _ordered((key >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def token_of(key: Block) -> Block:
    return (key & LAST_ID).to(tl.int32) ^ LAST_ID


@triton.jit
def find_top(logits: Pointer, size: Scalar) -> tuple[Scalar, Scalar, Block]:
    """The largest logit, with NaN as infinity; its token; and the largest of each lane."""
    lane = tl.arange(0, CHUNK)
    best, starts = tl.full([CHUNK], -INF, tl.float32), tl.zeros([CHUNK], tl.int32)
    for start in tl.range(0, size, CHUNK, loop_unroll_factor=4):
        chunk = tl.load(logits + start + lane, start + lane < size, -INF)
        chunk = tl.where(chunk == chunk, chunk, INF)
        starts = tl.where(chunk > best, start, starts)
        best = tl.maximum(best, chunk)
    top = tl.max(best)
    return top, tl.min(tl.where(best == top, starts + lane, LAST_ID)), best


@triton.jit
def floor_of(best: Block, count: Scalar) -> Scalar:
    """A logit that `count` tokens or more reach: the least of the maxima of that many parts of the row."""
    few = tl.min(tl.max(tl.reshape(best, [64, CHUNK // 64]), 1))
    many = tl.min(tl.max(tl.reshape(best, [512, CHUNK // 512]), 1))
    return tl.where(count <= 64, few, tl.where(count <= 512, many, -INF))


@triton.jit
def chunk_weights(logits: Pointer, start: Scalar, size: Scalar, top: Scalar, scale: Scalar) -> Block:
    token = start + tl.arange(0, CHUNK)
    return tl.exp((tl.load(logits + token, token < size, -INF) - top) * scale)


@triton.jit
def total_weight(logits: Pointer, size: Scalar, top: Scalar, scale: Scalar) -> Scalar:
    totals = tl.zeros([CHUNK], tl.float32)
    for start in tl.range(0, size, CHUNK, loop_unroll_factor=4):
        totals += chunk_weights(logits, start, size, top, scale)
    return tl.sum(totals)


@triton.jit
def list_from(keys: Pointer, logits: Pointer, size: Scalar, floor: Scalar) -> tuple[Scalar, Scalar]:
    """Writes the keys of the logits from `floor` up. Returns how many there are, and the least."""
    count, least = tl.zeros([], tl.int32), tl.full([CHUNK], GREATEST_KEY, tl.int64)
    for start in range(0, size, CHUNK):
        token = start + tl.arange(0, CHUNK)
        chunk = tl.load(logits + token, token < size, 0.0)
        taken = (token < size) & (chunk >= floor)
        key = key_of(chunk, token)
        tl.store(keys + count + tl.cumsum(taken.to(tl.int32)) - 1, key, taken)
        count += tl.sum(taken.to(tl.int32))
        least = tl.where(taken, tl.minimum(least, key), least)
    tl.debug_barrier()
    return count, tl.min(least)


@triton.jit
def survey(
    keys: Pointer,
    count: Scalar,
    cut: Scalar,
    top: Scalar,
    scale: Scalar,
    lightest: Scalar,
    COUNTS: tl.constexpr,
) -> tuple[Scalar, Scalar, Scalar]:
    """The number or the weight of the keys from `cut` up, the least of those, and the greatest of the rest.

    Weights below `lightest` count as 0.
    """
    amounts = tl.zeros([CHUNK], tl.float32)
    above, below = tl.full([CHUNK], GREATEST_KEY, tl.int64), tl.full([CHUNK], LEAST_KEY, tl.int64)
    for start in range(0, count, CHUNK):
        index = start + tl.arange(0, CHUNK)
        key = tl.load(keys + index, index < count, LEAST_KEY)
        is_above = key >= cut
        if COUNTS:
            amounts += is_above.to(tl.float32)
        else:
            weights = tl.exp((tl.where(is_above, logit_of(key), -INF) - top) * scale)
            amounts += tl.where(weights >= lightest, weights, 0.0)
        above = tl.where(is_above, tl.minimum(above, key), above)
        below = tl.where(is_above, below, tl.maximum(below, key))
    return tl.sum(amounts), tl.min(above), tl.max(below)


@triton.jit
def key_reaching(
    keys: Pointer,
    count: Scalar,
    low: Scalar,
    high: Scalar,
    target: Scalar,
    top: Scalar,
    scale: Scalar,
    lightest: Scalar,
    COUNTS: tl.constexpr,
) -> Scalar:
    """Bisects for the largest key from `low` to `high` at which `survey` reaches `target`, or else `low`."""
    while low < high:
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
        amount, above, below = survey(keys, count, middle, top, scale, lightest, COUNTS)
        low, high = tl.where(amount >= target, above, low), tl.where(amount >= target, high, below)
    return low
