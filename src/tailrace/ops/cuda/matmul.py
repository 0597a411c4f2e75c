"""Launches a matmul, with its FP8 input quantization and split-K reduction."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from tailrace.ops.cuda import tiles
from tailrace.ops.cuda.cache import FP8
from tailrace.ops.cuda.device import CudaDevice, Launch, ceil_div, power_of_two, strided
from tailrace.ops.cuda.formats import PACKED_FORMATS
from tailrace.ops.cuda.kernels import matmul, rowwise
from tailrace.ops.cuda.store import CudaMatrix
from tailrace.ops.interface import Gate

REDUCE_CHANNELS, REDUCE_ROWS = 128, 4


class Fp8Activations:
    """Scratch for the activations that are quantized to FP8 before a matmul."""

    def __init__(self, device: CudaDevice, uses: Iterable[tuple[CudaMatrix, int]]) -> None:
        """`uses` pairs each matrix with the most rows that it is multiplied by."""
        sizes = [(rows, matrix.inputs) for matrix, rows in uses if matrix.quantizes_activations] or [(0, 0)]
        self._codes = device.empty(max(rows * inputs for rows, inputs in sizes), dtype=FP8)
        self._scales = device.empty(max(sizes)[0], dtype=torch.float32)

    def of(
        self, x: Tensor, matrix: CudaMatrix, rows: int
    ) -> tuple[list[Launch], list[Tensor | int | None], Tensor | None]:
        """Returns the launches that quantize x, the matmul's input with its stride, and the row scales."""
        if not matrix.quantizes_activations:
            return [], strided(x), None
        padded = power_of_two(matrix.inputs)
        arguments = (self._codes, self._scales, *strided(x), matrix.inputs, padded)
        launch = Launch(rowwise.round_rows, (rows,), *arguments, num_warps=row_warps(padded))
        return [launch], [self._codes, matrix.inputs], self._scales


class Matmuls:
    """Owns the scratch that `matrices` share."""

    def __init__(self, device: CudaDevice, matrices: Collection[CudaMatrix], max_rows: int) -> None:
        self._device = device
        matrices = [run for matrix in matrices for _, run in matrix.runs]
        sums = max((_segments(each) * each.channels for each in matrices if _segments(each) > 1), default=0)
        self._partials = device.empty(sums * tiles.MAX_SPLIT_K_ROWS, dtype=torch.float32)
        self._fp8_inputs = Fp8Activations(device, ((each, max_rows) for each in matrices))

    def launches(
        self,
        y: Tensor,
        x: Tensor,
        matrix: CudaMatrix,
        rows: int,
        gate: Gate | None = None,
        updates: Tensor | None = None,
    ) -> list[Launch]:
        """`updates` is what LoRA adds to the sums, as [row, channel], flattened."""
        launches = []
        for first, run in matrix.runs:
            own_y, own_updates = y, updates
            if first:
                own_y, own_updates = y[:, first:], None if updates is None else updates[first:]
            launches += self._of_run(own_y, x, run, rows, gate, own_updates, matrix.channels)
        return launches

    def _of_run(
        self,
        y: Tensor,
        x: Tensor,
        matrix: CudaMatrix,
        rows: int,
        gate: Gate | None,
        updates: Tensor | None,
        updates_stride: int,
    ) -> list[Launch]:
        inputs, channels, segments = matrix.inputs, matrix.channels, _segments(matrix)
        spread = segments if rows <= tiles.MAX_SPLIT_K_ROWS else 1
        tile = tile_of(self._device, matrix, rows, spread)
        launches, source, row_scales = self._fp8_inputs.of(x, matrix, rows)
        launches.append(
            Launch(
                matmul.multiply,
                (ceil_div(channels, tile.channels) * ceil_div(rows, tile.rows), spread),
                *(*strided(y), *source, row_scales, *matrix.arguments, matrix.bias),
                *((None, self._partials) if spread > 1 else (updates, None)),
                *(rows, inputs, channels, matrix.outputs),
                *(ceil_div(_segment_inputs(matrix), tile.depth), segments, updates_stride),
                GATE=gate_of(matrix, gate),
                SEGMENTED=segments > 1,
                **tile_options(matrix, tile),
            )
        )
        if spread > 1:
            launches.append(
                Launch(
                    matmul.split_k_reduce,
                    (ceil_div(channels, REDUCE_CHANNELS), ceil_div(rows, REDUCE_ROWS)),
                    *(
                        *strided(y),
                        row_scales,
                        matrix.packed.channel_scales,
                        matrix.bias,
                        updates,
                        self._partials,
                    ),
                    *(
                        rows,
                        channels,
                        matrix.outputs,
                        updates_stride,
                        segments,
                        gate_of(matrix, gate),
                        REDUCE_CHANNELS,
                        REDUCE_ROWS,
                    ),
                )
            )
        return launches


def tile_of(device: CudaDevice, matrix: CudaMatrix, rows: int, spread: int) -> tiles.MatmulTile:
    if matrix.format == "mxfp4" and not device.is_hopper:
        rows = min(rows, 64)  # A taller MXFP4 tile needs over 99 KB of shared memory.
    return tiles.matmul_tile(device, matrix.format, matrix.channels, rows, spread)


def tile_options(matrix: CudaMatrix, tile: tiles.MatmulTile) -> dict[str, int | str]:
    return {
        "FORMAT": matrix.format,
        "WHOLE": matrix.inputs % tile.depth == 0,
        "CHANNELS": tile.channels,
        "ROWS": tile.rows,
        "DEPTH": tile.depth,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


def gate_of(matrix: CudaMatrix, gate: Gate | None) -> tuple[float, ...] | None:
    return tuple(map(float, gate or Gate(1))) if matrix.gated else None


def row_warps(columns: int) -> int:
    """Returns `num_warps` for a program that holds this many values at once."""
    return min(16, max(1, columns // 512))


def _segment_inputs(matrix: CudaMatrix) -> int:
    is_narrow = matrix.exact or (matrix.channels <= 512 and matrix.inputs >= 4096)
    is_cut = is_narrow or matrix.format in PACKED_FORMATS
    return tiles.segment_inputs(matrix.channels, matrix.inputs) if is_cut else matrix.inputs


def _segments(matrix: CudaMatrix) -> int:
    return ceil_div(matrix.inputs, _segment_inputs(matrix))
