"""What a traced model keeps of each sequence, and in which of two pools.

Both pools have blocks of the same positions. A sequence holds the *whole* pool's for all of its positions.
It holds the *recent* pool's only while they can still be read:
- The KV of the layers with a window, until the window has passed them.
- Or the recurrent states, as they are after the block's latest token. A chunk starts from the block of the
  position before it. It writes that of its last position, and the last block that it fills.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from tailrace.ops.graph import Node
from tailrace.ops.interface import CacheShape


class RowShape(NamedTuple):
    width: int
    group: int = 1
    """Only the last position of each group has a row."""

    def rows_in(self, block_size: int) -> int:
        return -(-block_size // self.group)


@dataclass
class CacheLayout:
    shape: CacheShape
    whole_layers: list[int] = field(default_factory=list)
    windowed_layers: list[int] = field(default_factory=list)
    window: int = 0
    """The longest of the windowed layers'."""
    rows: dict[str, RowShape] = field(default_factory=dict)
    """By owner. They are in the whole pool, in the KV cache's type."""
    states: dict[str, int] = field(default_factory=dict)
    """The float32 values of each owner."""

    @classmethod
    def plain(cls, shape: CacheShape) -> Self:
        return cls(shape, list(range(shape.layers)))

    @classmethod
    def of(cls, nodes: Iterable[Node], shape: CacheShape, context: int) -> Self:
        layout, windows = cls(shape), {}
        for node in nodes:
            settings, widths = node.settings, [value.width for value in node.inputs]
            match node.op:
                case "paged_attention" | "full_attention":
                    windows[settings.get("layer", 0)] = settings.get("window", 0)
                case "row_attention" | "choose_positions":
                    layout.rows[settings["owner"]] = RowShape(widths[1], settings.get("group", 1))
                case "convolve":
                    past = (len(settings["taps"]) - 1) * settings["dilation"]
                    layout.states[settings["owner"]] = max(1, past) * node.width
                case "delta_rule":
                    layout.states[settings["owner"]] = widths[0] // settings["key_heads"] * node.width
        for layer, window in windows.items():
            if 0 < window < context and not layout.states:
                layout.windowed_layers.append(layer)
                layout.window = max(layout.window, window)
            else:
                layout.whole_layers.append(layer)
        return layout

    @property
    def whole_shape(self) -> CacheShape:
        return self.shape._replace(layers=len(self.whole_layers))

    @property
    def windowed_shape(self) -> CacheShape:
        return self.shape._replace(layers=len(self.windowed_layers))

    @property
    def state_bytes(self) -> int:
        return 4 * sum(self.states.values())

    def row_numbers(self, block_size: int) -> int:
        return sum(shape.width * shape.rows_in(block_size) for shape in self.rows.values())

    def place_of(self, layer: int) -> tuple[bool, int]:
        """Whether the layer's KV is in the recent pool, and which of that pool's layers it is."""
        is_recent = layer in self.windowed_layers
        return is_recent, (self.windowed_layers if is_recent else self.whole_layers).index(layer)
