"""A traced function over preallocated buffers. It allocates nothing when it runs, and so can be captured."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tailrace.ops.cuda.attention import Attention, rope
from tailrace.ops.cuda.device import CudaDevice
from tailrace.ops.cuda.fusion import fuse
from tailrace.ops.cuda.kernels import rotary, rowwise
from tailrace.ops.cuda.launch import Launch, ceil_div, power_of_two, strided
from tailrace.ops.cuda.products import Products, row_warps
from tailrace.ops.cuda.step import StepShape
from tailrace.ops.cuda.store import CudaMatrix
from tailrace.ops.graph import Node, Rows, Tracer, Value, assign_buffers, keep_wanted_rows
from tailrace.ops.interface import Ops

PIECE = 1024  # columns of a row that one program takes
CPU_ONLY_SETTINGS = {"gate", "sinks", "head_dim"}


class Trace(NamedTuple):
    nodes: list[Node]
    output: Value

    @classmethod
    def of_step(cls, function: Callable[[Ops], Value]) -> Self:
        tracer = Tracer()
        output = function(tracer)
        for node in tracer.nodes:
            if lacking := node.settings.keys() & CPU_ONLY_SETTINGS:
                raise NotImplementedError(f"The op {node.op} has no CUDA kernel with {min(lacking)}.")
        return cls(*fuse(*keep_wanted_rows(tracer.nodes, output)))

    @classmethod
    def of_rows(cls, function: Callable[[Ops, Value], Value], width: int) -> Self:
        tracer = Tracer()
        output = function(tracer, tracer.input(width))
        return cls(*fuse(tracer.nodes, output))

    def matrices(self, setting: str = "matrix") -> list[CudaMatrix]:
        return [node.settings[setting] for node in self.nodes if setting in node.settings]


class Plan:
    def __init__(
        self,
        device: CudaDevice,
        trace: Trace,
        dtype: torch.dtype,
        max_rows: int,
        attention: Attention | None = None,
        output_dtype: torch.dtype | None = None,
    ) -> None:
        """Only ops that read ids, positions or the cache need `attention`."""

        def kind_of(node: Node) -> tuple[int, torch.dtype]:
            own = (output_dtype or dtype) if node is trace.output.node else dtype
            return node.width, torch.float32 if node.op == "rotary_angles" else own

        buffers = assign_buffers(*trace, kind_of, lambda kind: device.empty(max_rows, kind[0], dtype=kind[1]))

        def array(value: Value) -> Tensor:
            return buffers[value.node][:, value.start : value.start + value.width]

        self.max_rows = max_rows
        self.nodes = [node for node in trace.nodes if node.op != "input"]
        self.inputs = [array(node.value) for node in trace.nodes if node.op == "input"]
        self.output = array(trace.output)
        self._arrays = {node: [array(value) for value in (node.value, *node.inputs)] for node in self.nodes}
        self._products = Products(device, trace.matrices(), max_rows)
        self._attention = attention

    def launches(self, shape: StepShape) -> list[Launch]:
        return [launch for node in self.nodes for launch in self.launches_of(node, shape)]

    def variants(self) -> Iterator[Launch]:
        """Between them, every compiled form that a step of any shape may launch."""
        distinct = {}
        for node in self.nodes:
            matrix = node.settings.get("matrix")
            layouts = [(each.shape, each.stride(), each.storage_offset()) for each in self._arrays[node]]
            distinct[
                node.op, *layouts, matrix and (matrix.format, matrix.rounds_inputs, matrix.bias is None)
            ] = node
        for node in distinct.values():
            # Tiles change only at multiples of 16 rows.
            for rows in range(1, self.max_rows + 1 if node.op == "linear" else 2, 16):
                yield from self.launches_of(node, StepShape(rows, rows, 1, 1))

    def launches_of(self, node: Node, shape: StepShape) -> list[Launch]:
        rows = shape.tokens if node.rows == Rows.tokens else shape.wanted
        if not rows:
            return []
        (y, *inputs), settings = self._arrays[node], node.settings
        pieces = (rows, ceil_div(node.width, PIECE))
        match node.op:
            case "linear":
                return self._products.launches(y, inputs[0], settings["matrix"], rows)
            case "rms_norm" | "add_rms_norm":
                return [_rms_norm(y, inputs, rows, **settings)]
            case "add":
                return [Launch(rowwise.add, pieces, *strided(y, *inputs), node.width, PIECE)]
            case "rope":
                return [rope(y, inputs[0], inputs[1], rows)]

        assert self._attention is not None
        tables = self._attention.tables
        match node.op:
            case "rope_and_store":
                q, k, v, *angles = inputs
                return [
                    self._attention.store(y, q, k, v, angles[0] if angles else None, settings["layer"], rows)
                ]
            case "paged_attention":
                return self._attention.attend(y, inputs[0], shape, **settings)
            case "gather":
                return [
                    Launch(rowwise.gather, pieces, *strided(y, *inputs), tables.wanted, node.width, PIECE)
                ]
            case "embedding":
                return [embedding(y, settings["table"], tables.history, tables.positions, tables.slots, rows)]
            case "rotary_angles":
                pairs = node.width // 2
                arguments = (tables.positions, settings["frequencies"], float(settings["scale"]), pairs)
                return [Launch(rotary.rotary_angles, (rows,), *strided(y), *arguments, power_of_two(pairs))]
        raise NotImplementedError(f"The op {node.op} has no CUDA kernel.")


def embedding(
    y: Tensor, table: CudaMatrix, history: Tensor, positions: Tensor, slots: Tensor, rows: int
) -> Launch:
    where, width = (*strided(y, history), positions, slots), y.shape[1]
    return Launch(
        rowwise.embed, (rows, ceil_div(width, PIECE)), *where, *table.arguments, width, table.bits, PIECE
    )


def _rms_norm(y: Tensor, inputs: list[Tensor], rows: int, norm: Tensor, epsilon: float) -> Launch:
    x, residual, *_ = *inputs, None
    size, width = len(norm), inputs[0].shape[1]
    padded = power_of_two(size)
    runs = min(power_of_two(width // size), max(1, PIECE // padded))
    return Launch(
        rowwise.rms_norm,
        (rows, ceil_div(width, runs * size)),
        *(*strided(y, x, residual), norm, float(epsilon), width, size, runs, padded),
        num_warps=row_warps(runs * padded),
    )
