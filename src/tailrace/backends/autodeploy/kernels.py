"""What a device gives a transformers model: matrix products, paged attention and sampling."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tailrace.backends.interface import NewSequence, TokenScore
from tailrace.checkpoint.extremes import ExtremeLayers
from tailrace.checkpoint.tensor import ArrayRef
from tailrace.ops import Batch, Matrix
from tailrace.ops.interface import Integers

BLOCK_SIZE = 32


class AttentionSpec(NamedTuple):
    """One call to attention in a forward pass. Keys and values are padded to one `head_dim`."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int
    """0 is none, and so for `cap`."""
    cap: float
    sinks: Any
    """None, or a float32 array with a score for each head."""
    sees_images_whole: bool
    unfit_formats: Mapping[str, str] = MappingProxyType({})
    """The KV formats that cannot hold its keys or values, each with the reason."""


def why_unfit(specs: Sequence[AttentionSpec], format: str) -> str | None:
    return next((spec.unfit_formats[format] for spec in specs if format in spec.unfit_formats), None)


class Pages(Protocol):
    """A KV cache for each call to attention. All use the same block numbers."""

    def begin(self, batch: Batch, counts: Integers) -> None:
        """For the next forward pass. `counts` is the rows of each of its chunks."""

    def attend(self, call: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Each is [row, heads * head_dim]."""


class Sampler(Protocol):
    def admit(self, admission: NewSequence) -> None: ...

    def restrict(self, slot: int, mask: bytes) -> None: ...

    def sample(
        self, logits: Tensor, slots: Integers, positions: Integers
    ) -> tuple[list[int], dict[int, TokenScore]]:
        """The token at each of those places, drawn or from its prompt, and by row the scores asked for."""


class Kernels(Protocol):
    device: str
    place: torch.device
    dtype: torch.dtype
    """Of activations, and of the weights that stay in torch."""
    summary: str
    multiply_adds_per_s: float
    bytes_by_format: Counter[str]
    """Of all that has been packed."""

    def settle(self, stored_bytes: Counter[str], tables: Collection[str], context: int) -> None:
        """Fixes `dtype`, before all but `free_bytes`. `tables` names the embeddings and the head."""

    def keep_in_range(self, specs: Sequence[AttentionSpec], extreme: ExtremeLayers) -> None:
        """Before `pack`, widens any type that is too narrow, or raises if the options ask for it."""

    def free_bytes(self) -> int:
        """For weights and caches."""

    def pack(self, matrices: Sequence[ArrayRef]) -> list[Matrix]: ...

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """`x` may have any leading axes."""

    def embed(self, ids: Tensor, table: Matrix) -> Tensor: ...

    def check_pageable(self, specs: Sequence[AttentionSpec]) -> None:
        """Raises NotImplementedError with the reason."""

    def block_bytes(self, specs: Sequence[AttentionSpec]) -> int: ...

    def pages(
        self, specs: Sequence[AttentionSpec], blocks: int, slots: int, context: int, max_rows: int
    ) -> Pages: ...

    def sampler(self, history: Integers, vocab_size: int) -> Sampler:
        """`history` is [slot, position]. Each drawn token is written to it."""
