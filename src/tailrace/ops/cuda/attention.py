"""Launches the kernels for RoPE, the KV cache write and paged attention."""

import math

import torch
from torch import Tensor

from tailrace.errors import DeviceError
from tailrace.ops.caches import CacheLayout
from tailrace.ops.cuda import tiles
from tailrace.ops.cuda.cache import KvCache, StepMetadata, StepShape
from tailrace.ops.cuda.device import CudaDevice, Launch, ceil_div, power_of_two, strided
from tailrace.ops.cuda.kernels import attention
from tailrace.ops.interface import CacheShape

NO_WINDOW = 2**30
ROTATED_HEADS, MERGED_HEADS = 8, 4
# A split-KV launch has about this many programs for each SM, and at least two for each row and head.
SPLIT_KV_PROGRAMS = 8


def why_too_large(dtype: torch.dtype, head_dim: int, group: int) -> str | None:
    largest_head = tiles.LARGEST_HEAD_BYTES // dtype.itemsize
    if head_dim <= largest_head and group <= tiles.LARGEST_GROUP:
        return None
    return (
        f"The GPU's attention takes heads of up to {largest_head} dimensions, with up to "
        f"{tiles.LARGEST_GROUP} query heads for each KV head. This model has {head_dim} and {group}."
    )


class Attention:
    caches: list[KvCache]
    """The KV cache of each cache group. It is set last, since it takes all the remaining memory."""

    def __init__(
        self,
        device: CudaDevice,
        dtype: torch.dtype,
        shape: CacheShape,
        query_width: int,
        *,
        slots: int,
        context: int,
        max_rows: int,
        max_decodes: int,
        layout: CacheLayout | None = None,
    ) -> None:
        self._layout = layout or CacheLayout.plain(shape)
        _, self._kv_heads, self._head_dim = shape
        self._query_heads = query_width // shape.head_dim
        self._gqa_group = self._query_heads // shape.heads
        if reason := why_too_large(dtype, shape.head_dim, self._gqa_group):
            raise DeviceError(reason)
        self._device = device
        self._padded = max(16, power_of_two(shape.head_dim))
        self._whole, self._split = (
            tiles.attention_tile(device, dtype, shape.head_dim, s) for s in (False, True)
        )
        self._spans = attention.span_count(context)
        summary = self._padded + attention.SUMMARY_EXTRA.value
        self._summaries = device.empty(
            max_decodes, self._query_heads, self._spans, summary, dtype=torch.float32
        )
        self.tables = StepMetadata(
            device, slots, context, max_rows, max_decodes, self._whole.queries // self._gqa_group
        )

    def store(
        self,
        y: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        angles: Tensor | None,
        layer: int,
        rows: int,
        **rope_settings: int,
    ) -> Launch:
        """Applies RoPE if there are `angles`, and writes k and v to the cache."""
        stored, where = self._place(layer)
        return Launch(
            attention.rope_and_cache,
            (rows, ceil_div(self._query_heads, ROTATED_HEADS)),
            *(*strided(y, q, k, v, angles), *stored, *where),
            *(self._query_heads, self._kv_heads, self._head_dim, ROTATED_HEADS, self._padded),
            None if angles is None else _rope_constants(angles, **rope_settings),
        )

    def attend(
        self,
        y: Tensor,
        q: Tensor,
        shape: StepShape,
        layer: int,
        scale: float,
        window: int,
        sinks: Tensor | None = None,
    ) -> list[Launch]:
        tables, (stored, where), window = self.tables, self._place(layer), min(window or NO_WINDOW, NO_WINDOW)

        def launch(tile: tiles.AttentionTile, grid: tuple[int, int], summaries: Tensor | None) -> Launch:
            return Launch(
                attention.attend,
                grid,
                *(*strided(y, q), *stored, *where, tables.tile_starts, tables.tile_counts),
                *(sinks, summaries, self._spans, scale * math.log2(math.e), window),
                *(
                    self._kv_heads,
                    self._gqa_group,
                    self._head_dim,
                    self._padded,
                    tile.queries,
                    tile.positions,
                ),
                num_warps=tile.warps,
                num_stages=tile.stages,
            )

        launches = [launch(self._whole, (shape.tiles * self._kv_heads, 1), None)] if shape.tiles else []
        if items := shape.singles * self._kv_heads:
            lanes = min(self._spans, max(2, SPLIT_KV_PROGRAMS * self._device.multiprocessors // items))
            merge = Launch(
                attention.split_kv_reduce,
                (shape.singles, ceil_div(self._query_heads, MERGED_HEADS)),
                *(*strided(y), tables.positions, sinks, self._summaries, self._spans, window, NO_WINDOW),
                *(self._query_heads, self._head_dim, self._padded, MERGED_HEADS, stored[-1] is not None),
            )
            launches += [launch(self._split, (items, lanes), self._summaries), merge]
        return launches

    def _place(self, layer: int) -> tuple[tuple[Tensor | None, ...], list[Tensor | int | None]]:
        """Returns the layer's cache tensors, and the arguments that map a token to its place in them."""
        tables, (group, index) = self.tables, self._layout.place_of(layer)
        where = [*strided(tables.block_tables_of(group)), tables.positions, tables.slots]
        return self.caches[group].layers[index], where


def rope(y: Tensor, x: Tensor, angles: Tensor, rows: int, **rope_settings: int) -> Launch:
    """Launches RoPE alone, where it is not fused with the KV cache write."""
    head_dim = rope_settings.get("head_dim", angles.shape[1])
    heads, padded = x.shape[1] // head_dim, power_of_two(head_dim)
    piece = max(1, min(ROTATED_HEADS, 2048 // padded, power_of_two(heads)))
    return Launch(
        attention.rope_and_cache,
        (rows, ceil_div(heads, piece)),
        *(*strided(y, x, None, None, angles), *[None] * 8),
        *(heads, 0, head_dim, piece, padded, _rope_constants(angles, **rope_settings)),
    )


def _rope_constants(
    angles: Tensor, head_dim: int = 0, start: int = 0, in_pairs: int = False
) -> tuple[int, int, int]:
    return start, angles.shape[1] // 2, in_pairs
