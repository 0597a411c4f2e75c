"""What a traced model keeps of each sequence, and in which cache group.

Each op that keeps something has a `CacheSpec`, and ops with equal specs form a cache group. A group has its
own pool of blocks, and its own block table for each sequence. Block i of any group stands for the same
positions.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from tailrace.ops.graph import Node
from tailrace.ops.interface import CacheShape


class CacheSpec(NamedTuple):
    """Which earlier positions a token reads.

    - `full`: all of them. MLA's latent rows and a sparse indexer's keys are of this kind too.
    - `sliding_window`: the last `window`, counting its own.
    - `state`: a recurrent state. A block holds the state after its latest token. A chunk starts from the
      block of the position before it, and writes the block of its last position and the last block that it
      fills.
    """

    kind: Literal["full", "sliding_window", "state"] = "full"
    window: int = 0

    def first_block(self, position: int, block_size: int) -> int:
        """The earliest block that the token at this position reads."""
        if self.kind == "full":
            return 0
        return max(0, position - self._lookback) // block_size

    def blocks_to_resume(self, positions: int, block_size: int) -> range:
        """The blocks that a sequence needs in order to continue after `positions` tokens."""
        return range(self.first_block(positions, block_size), -(-positions // block_size))

    def blocks_while_decoding(self, block_size: int) -> int:
        """The most blocks that a decoding sequence holds in a sliding-window or state group."""
        return -(-self._lookback // block_size) + 1

    @property
    def _lookback(self) -> int:
        return 1 if self.kind == "state" else self.window - 1


FULL, STATE = CacheSpec("full"), CacheSpec("state")


class RowShape(NamedTuple):
    width: int
    group: int = 1
    """Only the last position of each group has a row."""

    def rows_in(self, block_size: int) -> int:
        return -(-block_size // self.group)


@dataclass
class GroupLayout:
    """What one block of a cache group holds. Rows and states are listed by the module that owns them."""

    layers: list[int] = field(default_factory=list)
    """The attention layers whose keys and values are in this group."""
    rows: dict[str, RowShape] = field(default_factory=dict)
    """MLA latents and indexer keys, which are stored in the KV cache's type."""
    states: dict[str, int] = field(default_factory=dict)
    """The number of float32 values in each recurrent state."""

    def row_numbers(self, block_size: int) -> int:
        return sum(shape.width * shape.rows_in(block_size) for shape in self.rows.values())

    @property
    def state_bytes(self) -> int:
        return 4 * sum(self.states.values())


@dataclass
class CacheLayout:
    shape: CacheShape
    groups: dict[CacheSpec, GroupLayout]
    """The first is always `FULL`. Even when it holds nothing, its blocks carry the prefix cache's keys."""

    @classmethod
    def plain(cls, shape: CacheShape) -> Self:
        return cls(shape, {FULL: GroupLayout(list(range(shape.layers)))})

    @classmethod
    def of(cls, nodes: Iterable[Node], shape: CacheShape, context: int) -> Self:
        groups = {FULL: GroupLayout()}
        for node in nodes:
            settings, widths = node.settings, [value.width for value in node.inputs]
            match node.op:
                case "paged_attention" | "full_attention":
                    layer, window = settings.get("layer", 0), settings["window"] if "layer" in settings else 0
                    spec = CacheSpec("sliding_window", window) if 0 < window < context else FULL
                    if layer not in (layers := groups.setdefault(spec, GroupLayout()).layers):
                        layers.append(layer)
                case "row_attention" | "choose_positions":
                    groups[FULL].rows[settings["owner"]] = RowShape(widths[1], settings.get("group", 1))
                case "convolve":
                    size = max(1, (len(settings["taps"]) - 1) * settings["dilation"]) * node.width
                    groups.setdefault(STATE, GroupLayout()).states[settings["owner"]] = size
                case "delta_rule":
                    size = widths[0] // settings["key_heads"] * node.width
                    groups.setdefault(STATE, GroupLayout()).states[settings["owner"]] = size
        return cls(shape, groups)

    def align(self, specs: Iterable[CacheSpec]) -> None:
        """Numbers the groups as `specs` does. Other pipeline stages may have groups that this one lacks."""
        self.groups = {spec: self.groups.get(spec, GroupLayout()) for spec in specs}

    def shape_of(self, group: GroupLayout) -> CacheShape:
        return self.shape._replace(layers=len(group.layers))

    def index_of(self, spec: CacheSpec) -> int:
        return list(self.groups).index(spec)

    def place_of(self, layer: int) -> tuple[int, int]:
        """The layer's cache group, and its place among that group's layers."""
        groups = enumerate(self.groups.values())
        return next((index, group.layers.index(layer)) for index, group in groups if layer in group.layers)
