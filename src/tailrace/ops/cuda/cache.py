"""The GPU's KV cache pools, and the attention metadata that kernels read in each step."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace.ops.caches import CacheLayout, CacheSpec
from tailrace.ops.cuda.device import CudaDevice, ceil_div
from tailrace.ops.cuda.kernels.common import KV_BLOCK
from tailrace.ops.interface import CacheShape, Integers

BLOCK_SIZE: int = KV_BLOCK.value
FP8 = torch.float8_e4m3fn


class KvCache:
    """A paged KV cache. FP8 has a scale for each token and head. An extra block takes padding tokens."""

    def __init__(self, device: CudaDevice, shape: CacheShape, dtype: torch.dtype, blocks: int) -> None:
        self.shape = shape
        rows = (shape.layers, 2, blocks + 1, shape.heads, BLOCK_SIZE)
        stored = device.empty(*rows, shape.head_dim, dtype=dtype)
        scales = device.empty(*rows, dtype=torch.float32) if dtype == FP8 else None
        self.layers: list[tuple[Tensor | None, ...]] = [
            (*stored[layer], *((None, None) if scales is None else scales[layer]))
            for layer in range(shape.layers)
        ]
        """For each layer: keys, values, key scales and value scales."""
        self.by_block = [each.movedim(2, 0) for each in (stored, scales) if each is not None and shape.layers]

    @staticmethod
    def block_bytes(shape: CacheShape, dtype: torch.dtype) -> int:
        head_bytes = shape.head_dim * dtype.itemsize + 4 * (dtype == FP8)
        return shape.layers * 2 * shape.heads * BLOCK_SIZE * head_bytes


class Pools:
    """The memory of all cache groups. Each has one extra block, to which padding tokens write."""

    def __init__(
        self, device: CudaDevice, layout: CacheLayout, dtype: torch.dtype, block_counts: Sequence[int]
    ) -> None:
        self._device = device
        self.spare_blocks = list(block_counts)
        stacks = layout.stacks()
        self.kv = [KvCache(device, stack.shape, dtype, block_counts[stack.group]) for stack in stacks]
        self.rows: dict[str, Tensor] = {}
        self.states: dict[str, Tensor] = {}
        self._parts: list[list[Tensor]] = []  # All of each group's memory, with the block as the first axis.
        for index, (group, count) in enumerate(zip(layout.groups.values(), block_counts, strict=True)):
            caches = (cache for cache, stack in zip(self.kv, stacks, strict=True) if stack.group == index)
            paged = [part for cache in caches for part in cache.by_block]
            for owner, shape in group.rows.items():
                rows = (count + 1) * shape.rows_in(BLOCK_SIZE)
                self.rows[owner] = device.empty(rows, shape.width, dtype=dtype)
            for owner, size in group.states.items():
                self.states[owner] = device.empty(count + 1, size, dtype=torch.float32)
            owned = [*(self.rows[each] for each in group.rows), *(self.states[each] for each in group.states)]
            self._parts.append(paged + [each.view(count + 1, -1) for each in owned])

    @staticmethod
    def block_bytes(layout: CacheLayout, dtype: torch.dtype) -> dict[CacheSpec, int]:
        return {
            spec: sum(KvCache.block_bytes(layout.shape_of_layer(layer), dtype) for layer in group.layers)
            + group.row_numbers(BLOCK_SIZE) * dtype.itemsize
            + group.state_bytes
            for spec, group in layout.groups.items()
        }

    def copy_blocks(self, copies: Iterable[tuple[int, int, int]]) -> None:
        """Copies blocks, each given as (cache group, source, target)."""
        for group, source, target in copies:
            for part in self._parts[group]:
                part[target].copy_(part[source])

    def read_blocks(self, group: int, blocks: Sequence[int]) -> bytes:
        """Copies blocks to the host, after waiting for the queued steps."""
        ids = self._device.upload(np.array(blocks, np.int64))
        parts = [each.view(torch.uint8).index_select(0, ids).flatten(1) for each in self._parts[group]]
        return self._device.download([torch.cat(parts, 1)]).wait()[0].tobytes() if parts else b""

    def write_blocks(self, group: int, blocks: Sequence[int], data: bytes) -> None:
        """Takes what `read_blocks` gave for as many blocks of the same layout."""
        if not (parts := [each.view(torch.uint8) for each in self._parts[group]]):
            return
        ids = self._device.upload(np.array(blocks, np.int64))
        rows = self._device.upload(np.frombuffer(bytearray(data), np.uint8)).view(len(blocks), -1)
        widths = [each[0].numel() for each in parts]
        for part, values in zip(parts, torch.split(rows, widths, 1), strict=True):
            part.index_copy_(0, ids, values.reshape(-1, *part.shape[1:]))


class StepShape(NamedTuple):
    """The sizes that determine a step's kernel launches."""

    tokens: int
    wanted: int
    singles: int = 0
    """The leading chunks of one token each, which are usually decodes. They use split-KV attention."""
    tiles: int = 0
    """The query tiles into which the other rows are divided for attention."""
    chunks: int = 0
    """The chunks after the singles."""
    reach: int = 0
    """An upper bound on the sequence lengths, or 0 for the whole context."""
    adapter_tiles: int = 0
    """The number of LoRA tiles, or 0 if no row has an adapter."""


class StepMetadata:
    def __init__(
        self, device: CudaDevice, slots: int, context: int, max_rows: int, max_decodes: int, tile_tokens: int
    ) -> None:
        self.context = context
        self.max_decodes = max_decodes
        self.spare_slot = slots
        """Padding tokens are all at position 0 of this slot, so they write equal values to one place."""
        self.block_tables = device.zeros(slots + 1, ceil_div(context, BLOCK_SIZE), dtype=torch.int32)
        """The block tables of the first cache group."""
        self._tables_by_group = {0: self.block_tables}
        self.tile_tokens = tile_tokens
        self._device = device
        self._rows = device.zeros(8, ceil_div(max_rows, 16) * 16, dtype=torch.int32)
        self.positions, self.slots, self.wanted, self.tile_starts, self.tile_counts = self._rows[:5]
        self.chunk_starts, self.chunk_counts, self.ends = self._rows[5:]

    def block_tables_of(self, cache_group: int) -> Tensor:
        if cache_group not in self._tables_by_group:
            self._tables_by_group[cache_group] = torch.zeros_like(self.block_tables)
        return self._tables_by_group[cache_group]

    @cached_property
    def history(self) -> Tensor:
        """Token ids as [slot, position]. They are allocated on first use, since attention needs none."""
        return self._device.zeros(self.spare_slot + 1, self.context, dtype=torch.int32)

    def write(
        self,
        positions: Integers,
        slots: Integers,
        wanted: Integers,
        counts: Integers,
        padded: int = 0,
        ends: Integers | None = None,
    ) -> StepShape:
        """Uploads a step's metadata. `counts` has the number of tokens in each chunk.

        A decode-only step may be `padded` to the batch size of a CUDA graph.
        """
        tokens = len(positions)
        rows = np.zeros((8, padded or tokens), np.int32)
        rows[0, :tokens], rows[1, :tokens], rows[2, : len(wanted)] = positions, slots, wanted
        if ends is not None:
            rows[7, :tokens] = ends
        if padded:
            rows[1, tokens:] = self.spare_slot
            rows[5], rows[6] = np.arange(padded), 1
            shape = StepShape(padded, padded, padded)
        else:
            singles = min(tokens if len(counts) == tokens else int((counts > 1).argmax()), self.max_decodes)
            tiles = self._cut(singles, counts[singles:], positions)
            rows[3:5, : tiles.shape[1]] = tiles
            rows[5:7, : len(counts)] = counts.cumsum() - counts, counts
            reach = int(positions.max()) + 1
            shape = StepShape(tokens, len(wanted), singles, tiles.shape[1], len(counts) - singles, reach)
        self._rows[:, : rows.shape[1]].copy_(self._device.upload(rows))
        return shape

    def _cut(self, first_row: int, counts: Integers, positions: Integers) -> Integers:
        """Returns the query tiles as [first rows, lengths], longest context first for load balance."""
        ends = first_row + counts.cumsum()
        tiles = -(-counts // self.tile_tokens)
        index = np.arange(tiles.sum()) - (tiles.cumsum() - tiles).repeat(tiles)
        starts = (ends - counts).repeat(tiles) + index * self.tile_tokens
        lengths = np.minimum(ends.repeat(tiles) - starts, self.tile_tokens)
        return np.array([starts, lengths], np.int32)[:, np.argsort(-positions[starts])]
