"""The ops that models are written in.

A tensor has one row for each token of the step. How many there are, and their ids, positions and
blocks, is run-time data that the ops hold: a model never sees it, so it cannot branch on it.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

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

RankGroup: TypeAlias = Literal["world", "tensor", "stages"]
"""All ranks, those of one stage, or one from each stage."""


class Batch(NamedTuple):
    """A step's rows. Those of one sequence are consecutive and in order."""

    ids: Integers
    positions: Integers
    slots: Integers
    wanted: Integers
    """The rows whose output is needed."""
    block_tables: Integers
    """[cache group, slot, position // block size] is the block that holds the position. See `ops.caches`.
    With one group, the first axis may be left out."""
    types: Integers | None = None
    """For an encoder: which text of a pair each token is in."""
    ends: Integers | None = None
    """Where attention sees ahead: the end of the positions that each token sees, or 0 for none ahead."""
    history: Integers | None = None
    """[slot, position] is the token's id."""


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


class Grouping(NamedTuple):
    """Experts rank by sigmoid(logit) + bias, within the `best` of `groups` by the sum of their top two."""

    bias: Vector
    groups: int
    best: int
    factor: float
    """Multiplies the shares, which are the sigmoids without the bias."""


class RowLayout(NamedTuple):
    """A cached row starts with a key for each head. The values start at `value_start`, and may overlap."""

    heads: int
    key_width: int
    value_start: int
    value_width: int


class DeltaRule(NamedTuple):
    """For each value head, the state decays by exp(-rate * softplus(a + bias)) at each token."""

    rates: Vector
    biases: Vector
    key_heads: int


class NgramHash(NamedTuple):
    """An n-gram's code is the XOR of id * multiplier over its tokens, the newest first.

    The heads are shared out evenly among n = 2 to len(multipliers). Each reads row code % size + offset.
    `boundary` stands for the tokens before the text's start, and for those before an earlier `boundary`.
    """

    multipliers: Sequence[int]
    sizes: Sequence[int]
    offsets: Sequence[int]
    boundary: int


class ModulePlace(NamedTuple):
    """Where a checkpoint's module lies among a matrix's stacked rows."""

    matrix: Matrix
    first_row: int
    rows: int


class StackedUpdate(NamedTuple):
    """An adapter adds x @ down.T @ up.T to a matrix's stacked rows from `first_row` on, before any gate."""

    first_row: int
    down: Floats
    up: Floats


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

    def table(self, parts: Sequence[TensorRef]) -> Matrix:
        """Stacks rows that are only ever looked up, a few at a time."""

    def vector(self, values: Floats) -> Vector: ...


class Ops(Protocol):
    """An op with an `owner` keeps something of each sequence between steps, under that name."""

    def given(self, width: int) -> Tensor:
        """Float32 rows that the backend writes before a step. They are zeros unless it does."""

    def overlay(self, x: Tensor, rows: Tensor, flags: Tensor) -> Tensor:
        """`rows` where the one column of `flags` is not 0, and x elsewhere."""

    def ngram_embedding(self, table: Matrix, hash: NgramHash) -> Tensor:
        """The table's rows for the n-grams that end at each token, head by head."""

    def embedding(self, table: Matrix) -> Tensor:
        """The table's row for each token's id."""

    def position_embedding(self, table: Vector) -> Tensor:
        """The row for each token's position, of a vector with two axes."""

    def type_embedding(self, table: Vector) -> Tensor:
        """The same for each token's type."""

    def linear(self, x: Tensor, matrix: Matrix, gate: Gate | None = None) -> Tensor:
        """x @ matrix.T + bias. A gated matrix's halves are joined by `gate`, or else as silu(gate) * up."""

    def head_linear(self, x: Tensor, matrices: Sequence[Matrix]) -> Tensor:
        """Multiplies the start of each head by that head's matrix. The rest of the head follows as it is."""

    def choose_experts(
        self, logits: Tensor, count: int, renormalizes: bool, grouping: Grouping | None = None
    ) -> Tensor:
        """[the likeliest experts | their shares of a softmax], over them alone if it `renormalizes`.

        In float32. The best comes first, and of equals the lowest.
        """

    def experts(self, x: Tensor, choices: Tensor, experts: Experts) -> Tensor:
        """The sum of the chosen gated MLPs' outputs, by their shares."""

    def scale(self, x: Tensor, factor: float) -> Tensor: ...

    def add(self, a: Tensor, b: Tensor) -> Tensor: ...

    def split(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        """Runs of columns, without a copy."""

    def concatenate(self, a: Tensor, b: Tensor) -> Tensor: ...

    def gated(self, x: Tensor, by: Tensor, is_silu: bool = False) -> Tensor:
        """x * sigmoid(by), or x * silu(by)."""

    def mix_streams(self, x: Tensor, logits: Tensor, count: int) -> Tensor:
        """The mean of the `count` runs of columns of x * sigmoid(logits)."""

    def spread(self, x: Tensor, logits: Tensor, factor: float = 1, onto: Tensor | None = None) -> Tensor:
        """A run of columns for each logit: factor * sigmoid(logit) * x, plus that run of `onto`."""

    def agreement(self, a: Tensor, b: Tensor, count: int) -> Tensor:
        """For each of `count` runs of n columns: sign(d) * sqrt(max(|d|, 1e-6)), with d = a·b / sqrt(n)."""

    def rms_norm(self, x: Tensor, weight: Vector, epsilon: float, size: int | None = None) -> Tensor:
        """Normalizes each run of `size` columns, or of len(weight). A shorter weight repeats."""

    def layer_norm(self, x: Tensor, weight: Vector, bias: Vector, epsilon: float) -> Tensor: ...

    def gelu(self, x: Tensor) -> Tensor:
        """The exact form, not the one with tanh."""

    def tanh(self, x: Tensor) -> Tensor: ...

    def rotary_angles(
        self, frequencies: Vector, scale: float, shifts: Tensor | None = None, axes: Vector | None = None
    ) -> Tensor:
        """scale * [cos | sin] of each token's position times the frequencies, in float32.

        For frequency i, column `axes[i]` of `shifts` is added to the position.
        """

    def rope(
        self, x: Tensor, angles: Tensor, head_dim: int | None = None, start: int = 0, in_pairs: bool = False
    ) -> Tensor:
        """Of n dimensions of each head from `start`, as many as `angles` has, rotates i with i + n / 2.

        Or, `in_pairs`, 2i with 2i + 1.
        """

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

    def choose_positions(
        self, q: Tensor, key: Tensor, weights: Tensor | None, owner: str, budget: int, group: int = 1
    ) -> Tensor:
        """The positions that each token is to attend to, in order and then -1s, as float32.

        Positions form groups from 0, and a group has the `key` of its last token. Of the groups that end
        by a token's position, the budget / group with the highest Σ weight * relu(q·key) over q's heads
        are chosen, and of equals the first. The unfinished group always is, so there are
        budget + group - 1 columns.
        """

    def row_attention(
        self,
        q: Tensor,
        row: Tensor,
        layout: RowLayout,
        owner: str,
        scale: float,
        chosen: Tensor | None = None,
    ) -> Tensor:
        """Stores each token's row, then attends over the `chosen` positions, or all up to its own."""

    def convolve(
        self, x: Tensor, taps: Vector, owner: str, dilation: int = 1, has_silu: bool = False
    ) -> Tensor:
        """For each column, Σ taps[i] * x over tokens `dilation` apart. The last tap has the token's own."""

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, rule: DeltaRule, owner: str
    ) -> Tensor:
        """Each value head's state S, [key, value], decays, gains sigmoid(b) * kᵀ(v - kS), and gives qS."""


class RankOps(Protocol):
    """What a model that is split over ranks needs as well. All ranks of a group call them in one order."""

    def all_reduce(self, x: Tensor, group: RankGroup) -> Tensor:
        """Added in the order of the ranks."""

    def all_gather(self, x: Tensor, widths: Sequence[int], group: RankGroup) -> Tensor:
        """Each rank's columns, side by side."""

    def send_to_next_stage(self, x: Tensor, stage: int, is_last: bool) -> Tensor:
        """That stage's x, on every stage."""

    def own_experts(self, x: Tensor, choices: Tensor, experts: Experts, first: int, total: int) -> Tensor:
        """Like `experts`, for those from number `first` on. A choice of any other adds nothing."""
