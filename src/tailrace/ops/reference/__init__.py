"""The ops in plain numpy, in double precision: the oracle that kernels are tested against."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tailrace.checkpoint import TensorRef
from tailrace.ops.interface import Batch, CacheShape, Experts, Floats, Gate

Array: TypeAlias = NDArray[np.float64]


class ReferenceMatrix(NamedTuple):
    weight: Array
    bias: Floats | None
    gated: bool


class ReferenceStore:
    def matrix(
        self,
        parts: Sequence[TensorRef],
        bias: Floats | None = None,
        *,
        gated: bool = False,
        exact: bool = False,
    ) -> ReferenceMatrix:
        return ReferenceMatrix(np.concatenate([part.read() for part in parts], dtype=np.float64), bias, gated)

    def vector(self, values: Floats) -> Floats:
        return values


class ReferenceCache:
    def __init__(
        self, shape: CacheShape, blocks: int, block_size: int, dtype: DTypeLike = np.float64
    ) -> None:
        self.shape = shape
        self.block_size = block_size
        self.keys = np.zeros((shape.layers, blocks * block_size, shape.heads, shape.head_dim), dtype)
        self.values = np.zeros_like(self.keys)


class ReferenceOps:
    def __init__(self, batch: Batch, cache: ReferenceCache) -> None:
        self._batch = batch
        self._cache = cache

    def embedding(self, table: ReferenceMatrix) -> Array:
        return table.weight[self._batch.ids]

    def position_embedding(self, table: Floats) -> Array:
        return table[self._batch.positions].astype(np.float64)

    def type_embedding(self, table: Floats) -> Array:
        return table[self._batch.types].astype(np.float64)

    def linear(self, x: Array, matrix: ReferenceMatrix, gate: Gate | None = None) -> Array:
        y = x @ matrix.weight.T
        if matrix.bias is not None:
            y += matrix.bias
        if matrix.gated:
            slope, cubic, limit, shift = gate or Gate(1)
            g, up = np.split(np.minimum(y, limit), 2, axis=1)
            y = g * np.exp(-np.logaddexp(0, -slope * g - cubic * g**3)) * (np.maximum(up, -limit) + shift)
        return y

    def choose_experts(self, logits: Array, count: int, renormalizes: bool) -> Array:
        chosen = np.argsort(-logits, axis=1, kind="stable")[:, :count]
        odds = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
        own = np.take_along_axis(odds, chosen, axis=1)
        return np.hstack([chosen, own / (own if renormalizes else odds).sum(axis=1, keepdims=True)])

    def experts(self, x: Array, choices: Array, experts: Experts) -> Array:
        y = np.zeros(x.shape)
        for row, (chosen, shares) in enumerate(choices.reshape(len(x), 2, -1)):
            for expert, share in zip(map(int, chosen), shares, strict=True):
                inner = self.linear(x[row : row + 1], experts.gate_up[expert], experts.gate)
                y[row] += share * self.linear(inner, experts.down[expert])[0]
        return y

    def scale(self, x: Array, factor: float) -> Array:
        return x * factor

    def add(self, a: Array, b: Array) -> Array:
        return a + b

    def split(self, x: Array, widths: Sequence[int]) -> list[Array]:
        return np.split(x, np.cumsum(widths)[:-1], axis=1)

    def rms_norm(self, x: Array, weight: Floats, epsilon: float) -> Array:
        runs = x.reshape(len(x), -1, len(weight)).astype(np.float64)
        normed: Array = runs / np.sqrt(np.mean(runs**2, axis=-1, keepdims=True) + epsilon) * weight
        return normed.reshape(x.shape)

    def layer_norm(self, x: Array, weight: Floats, bias: Floats, epsilon: float) -> Array:
        centred = x - x.mean(axis=1, keepdims=True, dtype=np.float64)
        return self.rms_norm(centred, weight, epsilon) + bias

    def gelu(self, x: Array) -> Array:
        tails: Array = np.vectorize(math.erfc)(x.astype(np.float64) / -math.sqrt(2))
        return x * tails / 2

    def tanh(self, x: Array) -> Array:
        return np.tanh(x.astype(np.float64))

    def rotary_angles(self, frequencies: Floats, scale: float) -> Array:
        # The angle is rounded to single precision, as it was when the model was trained.
        angles = np.outer(self._batch.positions.astype(np.float32), frequencies).astype(np.float64)
        return np.concatenate([np.cos(angles) * scale, np.sin(angles) * scale], axis=1)

    def rope(self, x: Array, angles: Array, head_dim: int | None = None) -> Array:
        cos, sin = np.split(angles[:, None, :], 2, axis=-1)
        width = angles.shape[1]
        first, second, rest = np.split(x.reshape(len(x), -1, head_dim or width), [width // 2, width], axis=-1)
        rotated: Array = np.concatenate(
            [first * cos - second * sin, second * cos + first * sin, rest], axis=-1
        )
        return rotated.reshape(x.shape)

    def paged_attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        layer: int,
        scale: float,
        window: int | None = None,
        sinks: Floats | None = None,
    ) -> Array:
        batch, cache = self._batch, self._cache
        _, heads, head_dim = cache.shape
        keys, values = cache.keys[layer], cache.values[layer]
        written = self._places(batch.slots, batch.positions)
        keys[written] = k.reshape(-1, heads, head_dim)
        values[written] = v.reshape(-1, heads, head_dim)

        out = np.empty(q.shape)
        for row, (slot, position) in enumerate(zip(batch.slots, batch.positions, strict=True)):
            seen = self._places(slot, np.arange(max(0, position + 1 - window) if window else 0, position + 1))
            out[row] = _attend(q[row], keys[seen], values[seen], scale, sinks)
        return out

    def full_attention(self, q: Array, k: Array, v: Array, scale: float) -> Array:
        slots = self._batch.slots
        keys, values = (each.reshape(len(q), *self._cache.shape[1:]) for each in (k, v))
        own = (slots == slot for slot in slots)
        return np.array(
            [_attend(row, keys[seen], values[seen], scale) for row, seen in zip(q, own, strict=True)]
        )

    def _places(self, slots: NDArray[np.integer], positions: NDArray[np.integer]) -> NDArray[np.integer]:
        size = self._cache.block_size
        return np.asarray(self._batch.block_tables[slots, positions // size] * size + positions % size)


def _attend(query: Array, keys: Array, values: Array, scale: float, sinks: Floats | None = None) -> Array:
    """One token's heads, over keys and values of shape [position, head, dimension]."""
    _, heads, head_dim = keys.shape
    scores = np.einsum("hgd,thd->hgt", query.reshape(heads, -1, head_dim).astype(np.float64), keys) * scale
    top = scores.max(axis=-1, keepdims=True)
    weights = np.exp(scores - top)
    weights /= weights.sum(axis=-1, keepdims=True) + (
        0 if sinks is None else np.exp(sinks.reshape(top.shape) - top)
    )
    return np.ravel(np.einsum("hgt,thd->hgd", weights, values))
