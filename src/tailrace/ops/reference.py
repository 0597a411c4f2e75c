"""The ops in plain numpy, in double precision: the oracle that kernels are tested against."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tailrace.checkpoint import TensorRef
from tailrace.ops.interface import (
    Activation,
    Batch,
    CacheShape,
    DeltaRule,
    Experts,
    Floats,
    Gate,
    Grouping,
    NgramHash,
    RowLayout,
    StateSpace,
)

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

    def table(self, parts: Sequence[TensorRef]) -> ReferenceMatrix:
        return self.matrix(parts)

    def vector(self, values: Floats) -> Floats:
        return values


class ReferenceCache:
    def __init__(
        self, shape: CacheShape, blocks: int, block_size: int, dtype: DTypeLike = np.float64
    ) -> None:
        self.shape = shape
        self.block_size = block_size
        self.places = blocks * block_size
        self.layers: dict[int, Array] = {}
        """Each layer's keys and values, as [2, place, head, dimension], from its first use."""
        self.dtype = dtype
        self.kept: dict[tuple[str, int, int], Array] = {}
        """Cached rows and recurrent states, by owner, slot and position."""


class ReferenceOps:
    def __init__(self, batch: Batch, cache: ReferenceCache, given: Floats | None = None) -> None:
        self._batch = batch
        self._cache = cache
        self._given = given

    def given(self, width: int) -> Array:
        return np.zeros((len(self._batch.ids), width)) + (0 if self._given is None else self._given)

    def overlay(self, x: Array, rows: Array, flags: Array) -> Array:
        return np.where(flags != 0, rows, x)

    def ngram_embedding(self, table: ReferenceMatrix, hash: NgramHash) -> Array:
        assert self._batch.history is not None
        rows, per_length = [], len(hash.sizes) // (len(hash.multipliers) - 1)
        for slot, position in self._tokens():
            ids = self._batch.history[slot, position::-1][: len(hash.multipliers)].tolist()
            ids = ids[: [*ids, hash.boundary].index(hash.boundary, 1)]
            ids += [hash.boundary] * (len(hash.multipliers) - len(ids))
            codes = np.bitwise_xor.accumulate(np.multiply(ids, hash.multipliers))[1:].repeat(per_length)
            rows.append(table.weight[codes % hash.sizes + hash.offsets].ravel())
        return np.array(rows)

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

    def head_linear(self, x: Array, matrices: Sequence[ReferenceMatrix]) -> Array:
        parts = []
        for head, matrix in zip(np.hsplit(x, len(matrices)), matrices, strict=True):
            start, rest = np.hsplit(head, [matrix.weight.shape[1]])
            parts += [self.linear(start, matrix), rest]
        return np.hstack(parts)

    def choose_experts(
        self,
        logits: Array,
        count: int,
        renormalizes: bool,
        grouping: Grouping | None = None,
        scales: Floats | None = None,
    ) -> Array:
        if grouping is not None:
            scores = _sigmoid(logits)
            ranks = (scores + grouping.bias).reshape(len(logits), grouping.groups, -1)
            order = np.argsort(-np.sort(ranks)[..., -2:].sum(axis=-1), kind="stable")
            ranks[np.arange(len(logits))[:, None], order[:, grouping.best :]] = -np.inf
            chosen = np.argsort(-ranks.reshape(logits.shape), kind="stable")[:, :count]
            own = np.take_along_axis(scores, chosen, axis=1)
            total = own.sum(axis=1, keepdims=True) + 1e-20 if renormalizes else 1
            return np.hstack([chosen, own / total * grouping.factor])
        chosen = np.argsort(-logits, axis=1, kind="stable")[:, :count]
        odds = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
        own = np.take_along_axis(odds, chosen, axis=1)
        shares = own / (own if renormalizes else odds).sum(axis=1, keepdims=True)
        return np.hstack([chosen, shares if scales is None else shares * scales[chosen]])

    def experts(self, x: Array, choices: Array, experts: Experts) -> Array:
        y = np.zeros(x.shape)
        for row, (chosen, shares) in enumerate(choices.reshape(len(x), 2, -1)):
            for expert, share in zip(map(int, chosen), shares, strict=True):
                inner = self.linear(x[row : row + 1], experts.gate_up[expert], experts.gate)
                if experts.activation:
                    inner = self.activate(inner, experts.activation)
                y[row] += share * self.linear(inner, experts.down[expert])[0]
        return y

    def scale(self, x: Array, factor: float) -> Array:
        return x * factor

    def scale_by_position(self, x: Array, beta: float, period: int) -> Array:
        return np.asarray(x * (1 + beta * np.log1p(self._batch.positions[:, None] // period)))

    def add(self, a: Array, b: Array) -> Array:
        return a + b

    def split(self, x: Array, widths: Sequence[int]) -> list[Array]:
        return np.split(x, np.cumsum(widths)[:-1], axis=1)

    def concatenate(self, a: Array, b: Array) -> Array:
        return np.hstack([a, b])

    def gated(self, x: Array, by: Array, is_silu: bool = False) -> Array:
        return x * _sigmoid(by) * (by if is_silu else 1)

    def mix_streams(self, x: Array, logits: Array, count: int) -> Array:
        return np.asarray(self.gated(x, logits).reshape(len(x), count, -1).mean(axis=1))

    def spread(self, x: Array, logits: Array, factor: float = 1, onto: Array | None = None) -> Array:
        runs = factor * _sigmoid(logits)[:, :, None] * x[:, None]
        return runs.reshape(len(x), -1) + (0 if onto is None else onto)

    def agreement(self, a: Array, b: Array, count: int) -> Array:
        products = (a.astype(np.float64) * b).reshape(len(a), count, -1)
        dots = products.sum(axis=-1) / math.sqrt(products.shape[-1])
        return np.asarray(np.sign(dots) * np.sqrt(np.maximum(np.abs(dots), 1e-6)))

    def rms_norm(self, x: Array, weight: Floats, epsilon: float, size: int | None = None) -> Array:
        runs = x.reshape(len(x), -1, size or len(weight)).astype(np.float64)
        normed = runs / np.sqrt(np.mean(runs**2, axis=-1, keepdims=True) + epsilon)
        return np.asarray(normed.reshape(-1, len(weight)) * weight).reshape(x.shape)

    def layer_norm(self, x: Array, weight: Floats, bias: Floats, epsilon: float) -> Array:
        centred = x - x.mean(axis=1, keepdims=True, dtype=np.float64)
        return self.rms_norm(centred, weight, epsilon) + bias

    def gelu(self, x: Array) -> Array:
        tails: Array = np.vectorize(math.erfc)(x.astype(np.float64) / -math.sqrt(2))
        return x * tails / 2

    def activate(self, x: Array, activation: Activation, times: Array | None = None) -> Array:
        x = x.astype(np.float64)
        match activation:
            case "gelu":
                y = self.gelu(x)
            case "gelu_tanh":
                y = x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
            case "relu2":
                y = np.square(np.maximum(x, 0))
        return np.asarray(y if times is None else y * times)

    def tanh(self, x: Array, cap: float = 1) -> Array:
        return np.asarray(cap * np.tanh(x.astype(np.float64) / cap))

    def rotary_angles(
        self, frequencies: Floats, scale: float, shifts: Array | None = None, axes: Floats | None = None
    ) -> Array:
        positions = self._batch.positions[:, None].astype(np.float64)
        if shifts is not None and axes is not None:
            positions = positions + shifts[:, axes.astype(int)]
        # The angle is rounded to single precision, as it was when the model was trained.
        angles = (positions.astype(np.float32) * frequencies).astype(np.float64)
        return np.concatenate([np.cos(angles) * scale, np.sin(angles) * scale], axis=1)

    def rope(
        self, x: Array, angles: Array, head_dim: int | None = None, start: int = 0, in_pairs: bool = False
    ) -> Array:
        cos, sin = np.split(angles[:, None, :], 2, axis=-1)
        width = angles.shape[1]
        heads = x.reshape(len(x), -1, head_dim or width).astype(np.float64)
        rotated = heads[..., start : start + width]
        first, second = (
            (rotated[..., 0::2], rotated[..., 1::2]) if in_pairs else np.split(rotated, 2, axis=-1)
        )
        first[:], second[:] = first * cos - second * sin, second * cos + first * sin
        return heads.reshape(x.shape)

    def paged_attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        layer: int,
        scale: float,
        window: int | None = None,
        sinks: Floats | None = None,
        head_dim: int | None = None,
        sees_ahead: bool = False,
    ) -> Array:
        batch, cache = self._batch, self._cache
        new = np.reshape([k, v], (2, len(q), -1, head_dim or cache.shape.head_dim))
        if layer not in cache.layers:
            cache.layers[layer] = np.zeros((2, cache.places, *new.shape[2:]), cache.dtype)
        cache.layers[layer][:, self._places(batch.slots, batch.positions)] = new
        return self.shared_attention(q, layer, scale, window, sees_ahead, sinks)

    def shared_attention(
        self,
        q: Array,
        layer: int,
        scale: float,
        window: int | None = None,
        sees_ahead: bool = False,
        sinks: Floats | None = None,
    ) -> Array:
        batch, (keys, values) = self._batch, self._cache.layers[layer]
        out = np.empty(q.shape)
        for row, (slot, position) in enumerate(zip(batch.slots, batch.positions, strict=True)):
            end = max(position + 1, batch.ends[row] if sees_ahead and batch.ends is not None else 0)
            seen = self._places(slot, np.arange(max(0, position + 1 - window) if window else 0, end))
            out[row] = _attend(q[row], keys[seen], values[seen], scale, sinks)
        return out

    def full_attention(self, q: Array, k: Array, v: Array, scale: float, window: int | None = None) -> Array:
        slots, positions = self._batch.slots, self._batch.positions
        keys, values = (each.reshape(len(q), *self._cache.shape[1:]) for each in (k, v))
        own = ((slots == slot) & (abs(positions - at) < (window or np.inf)) for slot, at in self._tokens())
        return np.array(
            [_attend(row, keys[seen], values[seen], scale) for row, seen in zip(q, own, strict=True)]
        )

    def choose_positions(
        self, q: Array, key: Array, weights: Array | None, owner: str, budget: int, group: int = 1
    ) -> Array:
        self._keep(owner, key.astype(self._cache.dtype))
        chosen = np.full((len(q), budget + group - 1), -1.0)
        for row, (slot, position) in enumerate(self._tokens()):
            keys = self._recall(owner, slot, range(group - 1, position + 1, group), key.shape[1])
            scores = np.maximum(keys @ q[row].reshape(-1, key.shape[1]).T, 0)
            scores = (scores if weights is None else scores * weights[row]).sum(axis=1)
            best = np.sort(np.argsort(-scores, kind="stable")[: budget // group])
            seen = [*(best[:, None] * group + np.arange(group)).flat, *range(len(keys) * group, position + 1)]
            chosen[row, : len(seen)] = seen
        return chosen

    def row_attention(
        self, q: Array, row: Array, layout: RowLayout, owner: str, scale: float, chosen: Array | None = None
    ) -> Array:
        self._keep(owner, row.astype(self._cache.dtype))
        heads, key_width, value_start, value_width = layout
        out = []
        for index, (slot, position) in enumerate(self._tokens()):
            seen = range(position + 1) if chosen is None else [int(at) for at in chosen[index] if at >= 0]
            rows = self._recall(owner, slot, seen, row.shape[1])
            keys = rows[:, : heads * key_width].reshape(len(rows), heads, -1)
            values = rows[:, value_start : value_start + heads * value_width].reshape(len(rows), heads, -1)
            out.append(_attend(q[index], keys, values, scale))
        return np.array(out)

    def convolve(
        self,
        x: Array,
        taps: Floats,
        owner: str,
        dilation: int = 1,
        has_silu: bool = False,
        bias: Floats | None = None,
    ) -> Array:
        self._keep(owner, x)
        y = np.empty(x.shape)
        for row, (slot, position) in enumerate(self._tokens()):
            seen = range(position, -1, -dilation)[: len(taps)]
            y[row] = (self._recall(owner, slot, seen, x.shape[1]) * taps[::-1][: len(seen)]).sum(axis=0)
        if bias is not None:
            y += bias
        return self.gated(y, y) if has_silu else y

    def delta_rule(
        self, q: Array, k: Array, v: Array, a: Array, b: Array, rule: DeltaRule, owner: str
    ) -> Array:
        heads, kept = a.shape[1], self._cache.kept
        q, k = (
            x.reshape(len(x), rule.key_heads, 1, -1).repeat(heads // rule.key_heads, axis=1) for x in (q, k)
        )
        decays = np.exp(-rule.rates * np.logaddexp(0, a.astype(np.float64) + rule.biases))[..., None, None]
        values, y = v.reshape(len(v), heads, 1, -1), np.empty(v.shape)
        for row, (slot, position) in enumerate(self._tokens()):
            empty = np.zeros((heads, k.shape[-1], values.shape[-1]))
            state = decays[row] * (kept.pop((owner, slot, position - 1)) if position else empty)
            change = _sigmoid(b[row])[:, None, None] * (values[row] - k[row] @ state)
            kept[owner, slot, position] = state = state + k[row].swapaxes(1, 2) * change
            y[row] = (q[row] @ state).ravel()
        return y

    def selective_scan(self, x: Array, b: Array, c: Array, dt: Array, space: StateSpace, owner: str) -> Array:
        heads, kept = dt.shape[1], self._cache.kept
        b, c = (
            each.reshape(len(x), space.groups, 1, -1).repeat(heads // space.groups, axis=1) for each in (b, c)
        )
        steps = np.clip(np.logaddexp(0, dt.astype(np.float64) + space.biases), *space.step_limits)
        decays = np.exp(-space.rates * steps)[..., None, None]
        values, y = x.reshape(len(x), heads, 1, -1), np.empty(x.shape)
        for row, (slot, position) in enumerate(self._tokens()):
            state = steps[row, :, None, None] * b[row].swapaxes(1, 2) * values[row]
            if position:
                state += decays[row] * kept.pop((owner, slot, position - 1))
            kept[owner, slot, position] = state
            y[row] = (c[row] @ state + space.skips[:, None, None] * values[row]).ravel()
        return y

    def _tokens(self) -> list[tuple[int, int]]:
        return list(zip(self._batch.slots.tolist(), self._batch.positions.tolist(), strict=True))

    def _keep(self, owner: str, rows: Array) -> None:
        self._cache.kept.update(
            ((owner, *token), row) for token, row in zip(self._tokens(), rows, strict=True)
        )

    def _recall(self, owner: str, slot: int, positions: Sequence[int], width: int) -> Array:
        return np.array([self._cache.kept[owner, slot, at] for at in positions], np.float64).reshape(
            -1, width
        )

    def _places(self, slots: NDArray[np.integer], positions: NDArray[np.integer]) -> NDArray[np.integer]:
        size = self._cache.block_size
        return np.asarray(self._batch.block_tables[slots, positions // size] * size + positions % size)


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x.astype(np.float64))))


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
