"""How images enter a decoder. The backend runs the vision tower, and gives each row its features."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tailrace.layers.weights import Weights
from tailrace.ops import Ops, Tensor, Vector


class ImageRows(NamedTuple):
    x: Tensor
    """The embeddings, with the images' features in place of their placeholders'."""
    flags: Tensor | None = None
    """One column, which is 1 for an image's token."""
    mrope: tuple[Tensor | None, Vector | None] = None, None
    """The last two arguments of `rotary_angles`."""
    deepstack: Sequence[Tensor] = ()
    """What to add after each of the first layers. It is 0 for text."""


class ImageInputs(NamedTuple):
    """A `given` row is: features | DeepStack's features | flag | M-RoPE's shifts of time, height, width."""

    token: int | None = None
    """The placeholder's id. With None the model reads only text, and this adds no op."""
    hidden_size: int = 0
    deepstack_layers: int = 0
    mrope_axes: Vector | None = None

    @property
    def feature_width(self) -> int:
        return self.hidden_size * (1 + self.deepstack_layers)

    @property
    def row_width(self) -> int:
        return self.feature_width + 1 + 3

    def __call__(self, ops: Ops, x: Tensor) -> ImageRows:
        if self.token is None:
            return ImageRows(x)
        widths = [self.hidden_size] * (1 + self.deepstack_layers) + [1, 3]
        features, *deepstack, flags, shifts = ops.split(ops.given(self.row_width), widths)
        mrope = None if self.mrope_axes is None else shifts, self.mrope_axes
        return ImageRows(ops.overlay(x, features, flags), flags, mrope, deepstack)


def interleaved_axes(weights: Weights, sections: tuple[int, int, int], frequencies: int) -> Vector:
    """Interleaved M-RoPE: frequencies cycle through time, height and width, and the rest go to time."""
    axes = [i % 3 * (i < 3 * sections[i % 3]) for i in range(frequencies)]
    return weights.constant(np.array(axes, np.float32))
