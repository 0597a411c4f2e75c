"""The CPU's KV cache pools, and the binding of graph ops to the C++ kernels."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tailrace.ops.caches import STATE, CacheLayout, CacheSpec
from tailrace.ops.cpu import _native
from tailrace.ops.cpu.device import BLOCK_SIZE, KV_FORMATS, CpuDevice, reserve
from tailrace.ops.graph import NamedOps, Rows
from tailrace.ops.interface import Batch, Floats


class CpuCache:
    def __init__(self, layout: CacheLayout, dtype: str, block_counts: Sequence[int]) -> None:
        self.layout, self._format = layout, KV_FORMATS[dtype]
        self._places, stacks = layout.places(), layout.stacks()
        self._kv = {
            number: CpuDevice.kv_cache(stack.shape, dtype, block_counts[stack.group])
            for number, stack in enumerate(stacks)
            if stack.layers
        }
        self._owned: dict[str, Any] = {}
        self._parts: list[list[Any]] = []  # All of each group's memory, as bytes with a row for each block.
        for index, (group, count) in enumerate(zip(layout.groups.values(), block_counts, strict=True)):
            owned = {
                owner: reserve(count, shape.rows_in(BLOCK_SIZE) * shape.width, dtype).view(np.uint8)
                for owner, shape in group.rows.items()
            } | {owner: reserve(count, 4 * size, np.uint8) for owner, size in group.states.items()}
            paged = [cache.memory() for number, cache in self._kv.items() if stacks[number].group == index]
            self._owned |= owned
            self._parts.append([*paged, *owned.values()])

    @staticmethod
    def block_bytes(layout: CacheLayout, dtype: str) -> dict[CacheSpec, int]:
        stacks = [stack for stack in layout.stacks() if stack.layers]
        return {
            spec: sum(CpuDevice.block_bytes(each.shape, dtype) for each in stacks if each.group == index)
            + group.row_numbers(BLOCK_SIZE) * np.dtype(dtype).itemsize
            + group.state_bytes
            for index, (spec, group) in enumerate(layout.groups.items())
        }

    def copy_blocks(self, copies: Iterable[tuple[int, int, int]]) -> None:
        """Copies blocks, each given as (cache group, source, target)."""
        for group, source, target in copies:
            for part in self._parts[group]:
                part[target] = part[source]

    def read_blocks(self, group: int, blocks: Sequence[int]) -> bytes:
        return b"".join(part[block].data for block in blocks for part in self._parts[group])

    def write_blocks(self, group: int, blocks: Sequence[int], data: bytes) -> None:
        """Takes what `read_blocks` gave for as many blocks of the same layout."""
        rows, start = np.frombuffer(data, np.uint8).reshape(len(blocks), -1), 0
        for part in self._parts[group]:
            part[list(blocks)] = rows[:, start : start + part.shape[1]]
            start += part.shape[1]

    def of_layer(self, layer: int) -> dict[str, Any]:
        """Returns the native op's cache arguments for an attention layer. Other ops use `of_owner`."""
        group, stack, index = self._places[layer]
        return {"cache": self._kv[stack], "layer": index, "cache_group": group}

    def of_owner(self, owner: str) -> dict[str, Any]:
        if STATE in self.layout.groups and owner in self.layout.groups[STATE].states:
            return {"blocks": self._owned[owner], "cache_group": self.layout.index_of(STATE)}
        return {"blocks": self._owned[owner], "format": self._format}


def append_op(
    segment: _native.Segment,
    op: str,
    rows: Rows,
    arrays: list[Floats],
    settings: dict[str, Any],
    cache: CpuCache | None,
) -> None:
    """Appends an op to a native segment. `arrays` has the output, and then the inputs."""
    settings = dict(settings)
    match op:
        case "embedding":
            settings["table"] = settings["table"].parts[0]
        case "ngram_embedding":
            settings["table"] = settings["table"].sources
        case "full_attention":
            op = "paged_attention"
            settings |= {"layer": 0, "sees_ahead": True, "is_two_sided": True}
        case "shared_attention":
            op = "paged_attention"
            settings |= {"k": None, "v": None}
        case "paged_attention":
            settings.pop("own_shape", None)  # The layer's cache knows it.
    for name in settings.keys() & {"gate_up", "down", "matrices"}:
        settings[name] = [each.parts[0] for each in settings[name]]
    if op == "paged_attention" or "owner" in settings:
        if cache is None:
            raise ValueError(f"{op} needs a cache")
        settings |= (
            cache.of_owner(settings.pop("owner"))
            if "owner" in settings
            else cache.of_layer(settings["layer"])
        )
    getattr(segment, op)(_native.Rows[rows.name], *arrays, **settings)


class EagerOps(NamedOps):
    """Runs each op on the caller's float32 arrays, without copying them.

    Only ops that read ids, positions or the cache need `batch` and `cache`.
    """

    def __init__(self, device: CpuDevice, batch: Batch | None = None, cache: CpuCache | None = None) -> None:
        self._cache = cache
        self._device = device
        self._batch = batch

    def _apply(self, op: str, width: int, *inputs: Floats, **settings: Any) -> Floats:
        if inputs:
            rows = len(inputs[0])
        elif self._batch is not None:
            rows = len(self._batch.ids)
        else:
            raise ValueError(f"{op} needs a batch")
        if op == "given":
            return np.zeros((rows, width), np.float32)
        y = np.empty((rows, width), np.float32)
        segment = _native.Segment(self._device.native)
        append_op(segment, op, Rows.tokens, [y, *inputs], settings, self._cache)
        segment.run(rows, 0, *(self._batch or ()))
        return y

    def _width(self, x: Floats) -> int:
        return int(x.shape[1])

    def _columns(self, x: Floats, start: int, stop: int) -> Floats:
        return x[:, start:stop]
