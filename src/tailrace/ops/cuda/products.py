"""The launches of a matrix product."""

from collections.abc import Collection

import torch
from torch import Tensor

from tailrace.ops.cuda import tiles
from tailrace.ops.cuda.cache import FP8
from tailrace.ops.cuda.device import CudaDevice
from tailrace.ops.cuda.formats import PACKED_FORMATS
from tailrace.ops.cuda.kernels import matmul, rowwise
from tailrace.ops.cuda.launch import Launch, ceil_div, power_of_two, strided
from tailrace.ops.cuda.store import CudaMatrix

JOINED_CHANNELS, JOINED_ROWS = 128, 4


class Products:
    """Owns the scratch that `matrices` share."""

    def __init__(self, device: CudaDevice, matrices: Collection[CudaMatrix], max_rows: int) -> None:
        self._device = device
        sums = max((_segments(each) * each.channels for each in matrices if _segments(each) > 1), default=0)
        self._partials = device.empty(sums * tiles.MOST_SPREAD_ROWS, dtype=torch.float32)
        rounded = max((each.inputs for each in matrices if each.rounds_inputs), default=0)
        self._rounded = device.empty(max_rows * rounded, dtype=FP8)
        self._row_scales = device.empty(max_rows, dtype=torch.float32)

    def launches(self, y: Tensor, x: Tensor, matrix: CudaMatrix, rows: int) -> list[Launch]:
        inputs, channels, segments = matrix.inputs, matrix.channels, _segments(matrix)
        spread = segments if rows <= tiles.MOST_SPREAD_ROWS else 1
        is_packed = matrix.format in PACKED_FORMATS
        tile = tiles.product_tile(self._device, x.dtype, is_packed, channels, rows, spread)
        launches, source, row_scales = [], strided(x), None
        if matrix.rounds_inputs:
            padded, row_scales = power_of_two(inputs), self._row_scales
            arguments = (self._rounded, row_scales, *source, inputs, padded)
            launches.append(Launch(rowwise.round_rows, (rows,), *arguments, num_warps=row_warps(padded)))
            source = [self._rounded, inputs]
        launches.append(
            Launch(
                matmul.multiply,
                (ceil_div(channels, tile.channels) * ceil_div(rows, tile.rows), spread),
                *(*strided(y), *source, row_scales, *matrix.arguments, matrix.bias),
                self._partials if spread > 1 else None,
                *(rows, inputs, channels, matrix.outputs),
                *(ceil_div(_segment_inputs(matrix), tile.depth), segments),
                BITS=matrix.bits,
                GATED=matrix.gated,
                SEGMENTED=segments > 1,
                WHOLE=inputs % tile.depth == 0,
                CHANNELS=tile.channels,
                ROWS=tile.rows,
                DEPTH=tile.depth,
                num_warps=tile.warps,
                num_stages=tile.stages,
            )
        )
        if spread > 1:
            launches.append(
                Launch(
                    matmul.join_segments,
                    (ceil_div(channels, JOINED_CHANNELS), ceil_div(rows, JOINED_ROWS)),
                    *(*strided(y), row_scales, matrix.packed.channel_scales, matrix.bias, self._partials),
                    *(rows, channels, matrix.outputs, segments, matrix.gated, JOINED_CHANNELS, JOINED_ROWS),
                )
            )
        return launches


def row_warps(columns: int) -> int:
    """For a program that holds this many values at once."""
    return min(16, max(1, columns // 512))


def _segment_inputs(matrix: CudaMatrix) -> int:
    is_packed = matrix.format in PACKED_FORMATS
    return tiles.segment_inputs(matrix.channels, matrix.inputs) if is_packed else matrix.inputs


def _segments(matrix: CudaMatrix) -> int:
    return ceil_div(matrix.inputs, _segment_inputs(matrix))
