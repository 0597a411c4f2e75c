"""Launches the recurrent ops: causal conv1d and the gated delta rule."""

from torch import Tensor

from tailrace.ops.cuda.cache import StepMetadata, StepShape
from tailrace.ops.cuda.device import Launch, ceil_div, power_of_two, strided
from tailrace.ops.cuda.kernels import recurrent

CONVOLVED_VALUES, TILES_PER_LANE = 2048, 4
# The recurrence is serial in tokens, so prefill is fastest with few columns for each warp.
STATE_COLUMNS = 8


def convolve(
    tables: StepMetadata,
    y: Tensor,
    x: Tensor,
    states: tuple[Tensor, Tensor],
    shape: StepShape,
    taps: Tensor,
    dilation: int,
    has_silu: bool,
) -> list[Launch]:
    width, rows = x.shape[1], max(8, power_of_two((len(taps) - 1) * dilation))
    columns = max(1, CONVOLVED_VALUES // rows)
    return [
        Launch(
            recurrent.convolve,
            (chunks, ceil_div(width, columns), max(1, tokens // (chunks * rows * TILES_PER_LANE))),
            *(*strided(y, x), taps, *_where(tables, states), first),
            *(width, len(taps), dilation, has_silu, rows, columns),
        )
        for first, chunks, tokens in (
            (0, shape.singles, 0),
            (shape.singles, shape.chunks, shape.tokens - shape.singles),
        )
        if chunks
    ]


def delta_rule(
    tables: StepMetadata,
    y: Tensor,
    inputs: list[Tensor],
    states: tuple[Tensor, Tensor],
    shape: StepShape,
    rates: Tensor,
    biases: Tensor,
    key_heads: int,
) -> Launch:
    heads = len(rates)
    key, value = inputs[0].shape[1] // key_heads, y.shape[1] // heads
    return Launch(
        recurrent.delta_rule,
        (ceil_div(value, STATE_COLUMNS), heads, shape.singles + shape.chunks),
        *(*strided(y, *inputs), rates, biases, *_where(tables, states)),
        *(heads // key_heads, key, value, power_of_two(key), STATE_COLUMNS),
        num_warps=max(1, power_of_two(key) // 128),
    )


def _where(tables: StepMetadata, states: tuple[Tensor, Tensor]) -> list[Tensor | int | None]:
    """`states` is the blocks' memory, and their block tables."""
    return [
        *strided(*states),
        tables.positions,
        tables.slots,
        tables.chunk_starts,
        tables.chunk_counts,
    ]
