"""Estimates from a model's weights how large its keys and values get, whatever the text.

Every key and value is at most a matmul and a rotation away from a norm, and a norm's weights bound its
output. So the traced ops are followed back to that norm. A matmul is measured by sending a few random rows
through it, which works for every weight format and costs about as much as decoding one token through it.
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tailrace.ops.graph import Node, Value
from tailrace.ops.interface import Floats, Matrix, RowLayout, Vector

Magnitudes: TypeAlias = NDArray[np.float64]

NARROW_FORMATS = ("float16", "int16", "int8", "fp8")
"""The KV cache formats that can overflow or lose small channels. The others have float32's range."""

FLOAT16_LARGEST = 65504
# Below 2^-14, float16's numbers are this far apart however small they are.
FLOAT16_STEP = 2.0**-24
INT8_GROUP = 32
# int16's numbers are about this far apart, as a share of the largest in their head.
INT16_STEP = 2.0**-15
# In int8 and fp8, a channel that is so much smaller than the largest that shares its scale is lost.
_LOST_BELOW = {"int8": 2.0**-10, "fp8": 2.0**-15}
# The error that is allowed, as a share of the result. It is about what each format's rounding costs anyway.
_TOLERANCE = {"float16": 2.0**-12, "int16": 2.0**-9, "int8": 2.0**-4, "fp8": 2.0**-4}

Multiply: TypeAlias = Callable[[Floats, Matrix], Floats]

# This many random rows estimate a channel's size to within about a third. That is enough: only an input
# parallel to the channel's weights reaches the bound, and an overflow fails just its own request.
PROBE_ROWS = 7


class Sizes(NamedTuple):
    """The magnitudes in each column of a tensor."""

    typical: Magnitudes
    largest: Magnitudes


def why_unfit(
    format: str, sizes: Sizes, head_dim: int, effect: Callable[[Magnitudes], float], slack: float = 1
) -> str | None:
    """Returns why the format cannot hold these keys or values, as a clause for a message, or None.

    `effect` estimates how much columns of given magnitudes add to attention's output. It tells a dead
    channel, which may be lost, from a tiny one that is scaled up later. It is called only if some channels
    are tiny. `slack` multiplies the error that is allowed.
    """
    typical, largest = sizes
    if format not in NARROW_FORMATS:
        return None
    if format == "float16":
        if largest.max() > FLOAT16_LARGEST:
            return f"can reach {largest.max():.2g}, and float16 ends at {FLOAT16_LARGEST}"
        error, reason = np.minimum(typical, FLOAT16_STEP), "are too small for float16"
    else:
        heads, group = typical.reshape(-1, head_dim), INT8_GROUP if format == "int8" else head_dim
        tops = np.maximum.reduceat(heads, range(0, head_dim, group), axis=1).repeat(group, axis=1)
        if format == "int16":
            error = np.minimum(heads, tops * INT16_STEP).ravel()
        else:
            error = np.where(heads < tops[:, :head_dim] * _LOST_BELOW[format], heads, 0).ravel()
        reason = f"have channels that differ too much in size to share a scale in {format}"
    tolerance = _TOLERANCE[format] * slack
    if (error > tolerance * typical).any() and effect(error) > tolerance * effect(typical):
        return reason
    return None


def effect_on_scores(queries: Magnitudes, keys: Magnitudes, head_dim: int) -> float:
    """Estimates the size of the attention scores. With GQA, each KV head meets several query heads."""
    keys = keys.reshape(-1, 1, head_dim)
    return float(np.sqrt(np.square(queries.reshape(len(keys), -1, head_dim) * keys).sum()))


class _Cached(NamedTuple):
    """What one attention op or indexer stores, and the queries that meet it."""

    node: Node
    queries: Value
    keys: Value
    values: Value | None
    key_dim: int
    value_dim: int = 0


class _UnknownOp(Exception):
    """An op that this estimate cannot follow lies between the last norm and the cache."""


class KvRanges:
    """`nodes` are as they were traced, before any fusion. `read` gives a vector's values on the host."""

    def __init__(
        self, nodes: Sequence[Node], head_dim: int, multiply: Multiply, read: Callable[[Vector], Floats]
    ) -> None:
        self._nodes, self._head_dim, self._multiply, self._read = nodes, head_dim, multiply, read
        self._sizes: dict[Node, Sizes] = {}

    def why_unfit(self, format: str, slack: float = 1) -> str | None:
        """Why a cache of that format would change the model's results, or None if it would not."""
        with np.errstate(all="ignore"):
            for index, cached in enumerate(self._all_cached()):
                try:
                    if reason := self._why_unfit(format, cached, slack):
                        settings = cached.node.settings
                        return reason.format(settings.get("owner") or f"layer {settings.get('layer', index)}")
                except _UnknownOp:
                    continue  # If it does overflow, the cache stores NaN and the request fails.
        return None

    def _why_unfit(self, format: str, cached: _Cached, slack: float) -> str | None:
        def on_scores(keys: Magnitudes) -> float:
            return effect_on_scores(self._of(cached.queries).typical, keys, cached.key_dim)

        def on_output(values: Magnitudes) -> float:
            heads = values.reshape(-1, cached.value_dim)
            return self._after_next_matmul(
                cached.node, heads.repeat(cached.node.width // len(values), axis=0)
            )

        if reason := why_unfit(format, self._of(cached.keys), cached.key_dim, on_scores, slack):
            return f"the keys of {{}} {reason}"
        if cached.values and (
            reason := why_unfit(format, self._of(cached.values), cached.value_dim, on_output, slack)
        ):
            return f"the values of {{}} {reason}"
        return None

    def _all_cached(self) -> Iterator[_Cached]:
        for node in self._nodes:
            match node.op, node.inputs:
                case "paged_attention" | "full_attention", [q, k, v]:
                    shape = node.settings.get("own_shape")
                    head_dim = shape.head_dim if shape else self._head_dim
                    yield _Cached(node, q, k, v, head_dim, head_dim)
                case "choose_positions", [q, k, *_]:
                    yield _Cached(node, q, k, None, k.width)
                case "row_attention", [q, row, *_]:
                    layout: RowLayout = node.settings["layout"]
                    k = Value(row.node, row.start, layout.heads * layout.key_width)
                    v = Value(row.node, row.start + layout.value_start, layout.heads * layout.value_width)
                    yield _Cached(node, q, k, v, layout.key_width, layout.value_width)

    def _of(self, value: Value) -> Sizes:
        if value.node not in self._sizes:
            self._sizes[value.node] = self._of_node(value.node)
        (typical, largest), columns = self._sizes[value.node], slice(value.start, value.start + value.width)
        return Sizes(typical[columns], largest[columns])

    def _of_node(self, node: Node) -> Sizes:
        settings = node.settings
        match node.op:
            case "rms_norm" | "layer_norm":
                weight = np.abs(self._read(settings.get("norm", settings.get("weight"))), dtype=np.float64)
                bias = np.abs(self._read(settings["bias"])) if "bias" in settings else 0
                # A run of n normalized columns has the length sqrt(n), all of which may be in one column.
                sizes = weight + bias, weight * math.sqrt(settings.get("size", len(weight))) + bias
                return Sizes(*(np.tile(each, node.width // len(weight)) for each in sizes))
            case "linear" | "head_linear":
                constant, spread = self._through(node, self._of(node.inputs[0]).typical)
                # The same holds for the normalized input here, by the Cauchy-Schwarz inequality.
                reach = math.sqrt(node.inputs[0].width)
                return Sizes(constant + spread, constant + reach * spread)
            case "rope":
                return self._rotated(node)
            case "scale":
                return Sizes(*(each * abs(settings["factor"]) for each in self._of(node.inputs[0])))
            case "scale_by_position":  # It scales only queries, and by less than 2.
                return self._of(node.inputs[0])
            case "concatenate":
                return Sizes(*map(np.concatenate, zip(*map(self._of, node.inputs), strict=True)))
            case "mix_streams":
                return Sizes(
                    *(each.reshape(-1, node.width).mean(axis=0) for each in self._of(node.inputs[0]))
                )
        raise _UnknownOp

    def _rotated(self, node: Node) -> Sizes:
        (typical, largest), angles = self._of(node.inputs[0]), node.inputs[1].node
        while angles.op == "convolve":  # This convolution only selects an earlier token's angles.
            angles = angles.inputs[0].node
        if angles.op != "rotary_angles":
            raise _UnknownOp
        factors, start = np.ones(node.settings.get("head_dim", angles.width)), node.settings.get("start", 0)
        factors[start : start + angles.width] = angles.settings["scale"]
        factors = np.tile(factors, node.width // len(factors))
        return Sizes(typical * factors, largest * factors * math.sqrt(2))

    def _after_next_matmul(self, node: Node, magnitudes: Magnitudes) -> float:
        """Estimates the norm after the output projection, if the output of `node` has these magnitudes."""
        for reader in self._nodes:
            if reader.inputs[:1] == [node.value]:
                if reader.op == "gated":
                    return self._after_next_matmul(reader, magnitudes)
                if reader.op in ("linear", "head_linear"):
                    return float(np.sqrt(np.square(self._through(reader, magnitudes.ravel())[1]).sum()))
        raise _UnknownOp

    def _through(self, node: Node, typical: Magnitudes) -> tuple[Magnitudes, Magnitudes]:
        """The magnitudes of a matmul's bias, and the typical ones of the rest of its output."""
        x = _probe(len(typical)) * typical.astype(np.float32)
        if node.op == "linear":
            y = self._multiply(x, node.settings["matrix"])
        else:
            matrices, parts = node.settings["matrices"], []
            for head, matrix in zip(np.split(x, len(matrices), axis=1), matrices, strict=True):
                start, rest = np.split(head, [matrix.inputs], axis=1)
                parts += [self._multiply(np.ascontiguousarray(start), matrix), rest]
            y = np.hstack(parts)
        products = (y[1:] - y[0]).astype(np.float64)
        return np.abs(y[0], dtype=np.float64), np.sqrt(np.einsum("rc,rc->c", products, products) / PROBE_ROWS)


@lru_cache(8)
def _probe(width: int) -> Floats:
    """A row of zeros, then rows of random signs. They are the same in every process and version of numpy."""
    random = np.frombuffer(hashlib.shake_128().digest(PROBE_ROWS * width), np.uint8).reshape(
        PROBE_ROWS, width
    )
    return np.vstack([np.zeros(width), np.where(random & 1, 1, -1)]).astype(np.float32)
