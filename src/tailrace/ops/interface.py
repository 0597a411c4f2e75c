"""The ops that models are written in.

A tensor has one row for each token of the step. How many there are, and their ids, positions and
blocks, is run-time data that the ops hold: a model never sees it, so it cannot branch on it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tailrace.checkpoint import TensorRef
from tailrace.checkpoint.tensor import FLOAT_FORMATS as FLOAT_FORMATS

Floats: TypeAlias = NDArray[np.float32]
Integers: TypeAlias = NDArray[np.int32]

INTEGER_FORMATS = ("q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k", "iq4_nl", "mxfp4")

# Each implementation has its own, and a model only passes them along.
Tensor: TypeAlias = Any
Matrix: TypeAlias = Any
Vector: TypeAlias = Any


class Batch(NamedTuple):
    """A step's rows. Those of one sequence are consecutive and in order."""

    ids: Integers
    positions: Integers
    slots: Integers
    wanted: Integers
    """The rows whose output is needed."""
    block_tables: Integers
    """[slot, position // block size] is the KV block that holds the position."""
    types: Integers | None = None
    """For an encoder: which text of a pair each token is in."""
    ends: Integers | None = None
    """Where attention sees ahead: the end of the positions that each token sees, or 0 for none ahead."""


class CacheShape(NamedTuple):
    layers: int
    heads: int
    head_dim: int


class Gate(NamedTuple):
    """g * sigmoid(slope * g + cubic * g³) * (up + shift), with g at most `limit`, and up within it of 0."""

    slope: float
    cubic: float = 0
    limit: float = float("inf")
    shift: float = 0


class Experts(NamedTuple):
    gate_up: Sequence[Matrix]
    down: Sequence[Matrix]
    gate: Gate | None = None


class WeightStore(Protocol):
    """Turns a checkpoint's tensors into the form that one implementation computes on."""

    def matrix(
        self,
        parts: Sequence[TensorRef],
        bias: Floats | None = None,
        *,
        gated: bool = False,
        exact: bool = False,
    ) -> Matrix:
        """Stacks parts of shape [outputs, inputs]. If `gated`, the halves are gate and up.

        An `exact` one computes in float32, whatever the others become.
        """

    def vector(self, values: Floats) -> Vector: ...


class Ops(Protocol):
    def embedding(self, table: Matrix) -> Tensor:
        """The table's row for each token's id."""

    def position_embedding(self, table: Vector) -> Tensor:
        """The row for each token's position, of a vector with two axes."""

    def type_embedding(self, table: Vector) -> Tensor:
        """The same for each token's type."""

    def linear(self, x: Tensor, matrix: Matrix, gate: Gate | None = None) -> Tensor:
        """x @ matrix.T + bias. A gated matrix's halves are joined by `gate`, or else as silu(gate) * up."""

    def choose_experts(self, logits: Tensor, count: int, renormalizes: bool) -> Tensor:
        """[the likeliest experts | their shares of a softmax], over them alone if it `renormalizes`."""

    def experts(self, x: Tensor, choices: Tensor, experts: Experts) -> Tensor:
        """The sum of the chosen gated MLPs' outputs, by their shares."""

    def scale(self, x: Tensor, factor: float) -> Tensor: ...

    def add(self, a: Tensor, b: Tensor) -> Tensor: ...

    def split(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        """Runs of columns, without a copy."""

    def rms_norm(self, x: Tensor, weight: Vector, epsilon: float) -> Tensor:
        """Normalizes each run of len(weight) columns: the whole row, or each head."""

    def layer_norm(self, x: Tensor, weight: Vector, bias: Vector, epsilon: float) -> Tensor: ...

    def gelu(self, x: Tensor) -> Tensor:
        """The exact form, not the one with tanh."""

    def tanh(self, x: Tensor) -> Tensor: ...

    def rotary_angles(self, frequencies: Vector, scale: float) -> Tensor:
        """scale * [cos | sin] of each token's position times the frequencies."""

    def rope(self, x: Tensor, angles: Tensor, head_dim: int | None = None) -> Tensor:
        """Of each head's first n dimensions, as many as `angles` has, rotates i with i + n / 2."""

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
        """Stores k and v in the layer's cache, then attends causally over the last `window` positions.

        `sinks` has one more score for each head, which takes its share and adds no value.
        """

    def full_attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Each token sees up to its end, and all that must be in the step. The cache's layer 0 is scratch."""
