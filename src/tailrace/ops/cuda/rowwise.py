"""Launches the embedding, norm and elementwise kernels."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tailrace.ops.cuda.device import Launch, ceil_div, power_of_two, strided
from tailrace.ops.cuda.kernels import rowwise
from tailrace.ops.cuda.matmul import row_warps
from tailrace.ops.cuda.store import CudaMatrix

PIECE = 1024  # The columns of a row that one program takes.


def launch_of(op: str, y: Tensor, inputs: list[Tensor], rows: int, settings: dict[str, Any]) -> Launch | None:
    """Returns the op's launch, or None if it is not a norm or an elementwise op."""
    width = y.shape[1]
    match op:
        case "rms_norm" | "add_rms_norm":
            return _rms_norm(y, inputs, rows, **settings)
        case "layer_norm":
            padded = power_of_two(width)
            arguments = (settings["weight"], settings["bias"], float(settings["epsilon"]), width, padded)
            return Launch(
                rowwise.layer_norm, (rows,), *strided(y, *inputs), *arguments, num_warps=row_warps(padded)
            )
        case "agreement":
            return Launch(
                rowwise.agreement, (rows, width), *strided(y, *inputs), inputs[0].shape[1] // width, PIECE
            )
        case "add":
            return by_pieces(rowwise.add, y, inputs, rows)
        case "overlay":
            return by_pieces(rowwise.overlay, y, inputs, rows)
        case "scale":
            return by_pieces(rowwise.scale, y, inputs, rows, float(settings["factor"]))
        case "activate":
            return activate(y, inputs[0], inputs[1] if len(inputs) > 1 else None, rows, **settings)
        case "tanh":
            return activate(y, inputs[0], None, rows, "tanh", **settings)
        case "concatenate":
            return by_pieces(rowwise.concatenate, y, inputs, rows, inputs[0].shape[1])
        case "gated":
            return by_pieces(rowwise.gated, y, inputs, rows, settings["is_silu"])
        case "mix_streams":
            return by_pieces(rowwise.mix_streams, y, inputs, rows, inputs[0].shape[1] // width)
        case "spread":
            x, logits, onto = inputs[0], inputs[1], inputs[2] if len(inputs) > 2 else None
            grid = (rows, ceil_div(x.shape[1], PIECE), logits.shape[1])
            return Launch(
                rowwise.spread,
                grid,
                *strided(y, x, logits, onto),
                float(settings["factor"]),
                x.shape[1],
                PIECE,
            )
    return None


def activate(
    y: Tensor, x: Tensor, times: Tensor | None, rows: int, activation: str, cap: float = 1
) -> Launch:
    return by_pieces(rowwise.activate, y, [x, times], rows, float(cap), activation)


def by_pieces(kernel: Any, y: Tensor, inputs: Sequence[Tensor | None], rows: int, *arguments: Any) -> Launch:
    width = y.shape[1]
    return Launch(kernel, (rows, ceil_div(width, PIECE)), *strided(y, *inputs), *arguments, width, PIECE)


def embedding(
    y: Tensor, table: CudaMatrix, history: Tensor, positions: Tensor, slots: Tensor, rows: int
) -> Launch:
    where, width = (*strided(y, history), positions, slots), y.shape[1]
    return Launch(
        rowwise.embed, (rows, ceil_div(width, PIECE)), *where, *table.arguments, width, table.format, PIECE
    )


def _rms_norm(
    y: Tensor, inputs: list[Tensor], rows: int, norm: Tensor, epsilon: float, size: int = 0
) -> Launch:
    x, residual, *_ = *inputs, None
    size, width = size or len(norm), inputs[0].shape[1]
    padded = power_of_two(size)
    runs = min(power_of_two(width // size), max(1, PIECE // padded))
    return Launch(
        rowwise.rms_norm,
        (rows, ceil_div(width, runs * size)),
        *(*strided(y, x, residual), norm, float(epsilon), width, len(norm), size, runs, padded),
        num_warps=row_warps(runs * padded),
    )
