"""The op interface as one call: an op's name, its width, its inputs and its settings."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from tailrace.ops.interface import Experts, Gate, Matrix, Tensor, Vector


class NamedOps(ABC):
    """Names the op behind each call. A subclass runs it at once, or records it."""

    @abstractmethod
    def _apply(self, op: str, width: int, *inputs: Tensor, **settings: Any) -> Tensor: ...

    @abstractmethod
    def _width(self, x: Tensor) -> int: ...

    @abstractmethod
    def _columns(self, x: Tensor, start: int, stop: int) -> Tensor: ...

    def embedding(self, table: Matrix) -> Tensor:
        return self._apply("embedding", table.inputs, table=table)

    def position_embedding(self, table: Vector) -> Tensor:
        return self._apply("position_embedding", table.shape[1], table=table)

    def type_embedding(self, table: Vector) -> Tensor:
        return self._apply("type_embedding", table.shape[1], table=table)

    def linear(self, x: Tensor, matrix: Matrix, gate: Gate | None = None) -> Tensor:
        return self._apply("linear", matrix.outputs, x, matrix=matrix, **_given(gate=gate))

    def choose_experts(self, logits: Tensor, count: int, renormalizes: bool) -> Tensor:
        return self._apply("choose_experts", 2 * count, logits, renormalizes=renormalizes)

    def experts(self, x: Tensor, choices: Tensor, experts: Experts) -> Tensor:
        return self._apply("experts", self._width(x), x, choices, **experts._asdict())

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self._apply("scale", self._width(x), x, factor=factor)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self._apply("add", self._width(a), a, b)

    def split(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        if sum(widths) != self._width(x):
            raise ValueError(f"split: {list(widths)} do not add up to {self._width(x)} columns")
        return [self._columns(x, start, stop) for start, stop in pairwise(accumulate(widths, initial=0))]

    def rms_norm(self, x: Tensor, weight: Vector, epsilon: float) -> Tensor:
        return self._apply("rms_norm", self._width(x), x, norm=weight, epsilon=epsilon)

    def layer_norm(self, x: Tensor, weight: Vector, bias: Vector, epsilon: float) -> Tensor:
        return self._apply("layer_norm", self._width(x), x, weight=weight, bias=bias, epsilon=epsilon)

    def gelu(self, x: Tensor) -> Tensor:
        return self._apply("gelu", self._width(x), x)

    def tanh(self, x: Tensor) -> Tensor:
        return self._apply("tanh", self._width(x), x)

    def rotary_angles(self, frequencies: Vector, scale: float) -> Tensor:
        return self._apply("rotary_angles", 2 * len(frequencies), frequencies=frequencies, scale=scale)

    def rope(self, x: Tensor, angles: Tensor, head_dim: int | None = None) -> Tensor:
        is_whole = head_dim == self._width(angles)
        return self._apply(
            "rope", self._width(x), x, angles, **_given(head_dim=None if is_whole else head_dim)
        )

    def paged_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: int,
        scale: float,
        window: int | None = None,
        sinks: Vector | None = None,
    ) -> Tensor:
        settings = {"layer": layer, "scale": scale, "window": window or 0, **_given(sinks=sinks)}
        return self._apply("paged_attention", self._width(q), q, k, v, **settings)

    def full_attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        return self._apply("full_attention", self._width(q), q, k, v, scale=scale)


def _given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}
