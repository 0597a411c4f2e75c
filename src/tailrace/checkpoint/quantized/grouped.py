"""Integer weights with a scale and a zero point for each group of inputs: scale * (code - zero)."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from tailrace.checkpoint.gguf.tensor_types import BY_DTYPE
from tailrace.checkpoint.quantized.bits import BLOCK, Bytes, look_up, rows_for, to_blocks, unpack
from tailrace.checkpoint.quantized.options import Grouping
from tailrace.checkpoint.quantized.raw import RawTensors, mapped, to_half
from tailrace.checkpoint.tensor import TensorRef, as_floats
from tailrace.errors import CheckpointError

# Work is done in pieces that stay in the processor's cache.
_PIECE_WEIGHTS = 2**19


@dataclass(frozen=True, eq=False)
class Packing(ABC):
    """One module's tensors. Each tool arranges them in its own way, and gives them here output by output."""

    grouping: Grouping
    group_of_input: NDArray[np.intp]
    codes: TensorRef
    scales: TensorRef
    zeros: TensorRef | None

    @abstractmethod
    def read_codes(self, words: NDArray[np.uint32], rows: slice) -> Bytes:
        """Packed in the order of the inputs, and contiguous. `words` is the mapped tensor."""

    @abstractmethod
    def read_zeros(self, words: NDArray[np.uint32], rows: slice) -> Bytes:
        """[rows, groups]"""

    def read_scales(self, rows: slice) -> NDArray[np.float32]:
        """[rows, groups]"""
        stored = mapped(self.scales, "<u4" if self.scales.dtype == "float32" else "<u2")
        return as_floats(stored[:, rows].T.copy().view(np.uint8), self.scales.dtype)


@dataclass(frozen=True, kw_only=True)
class GroupedRef(TensorRef):
    """GGUF blocks, or float16 where they cannot hold the weights. The bytes are in no file."""

    is_derived: ClassVar[bool] = True
    packing: Packing
    first_row: int = 0

    def rows(self, start: int, stop: int) -> Self:
        return replace(super().rows(start, stop), offset=self.offset, first_row=self.first_row + start)

    def stored(self) -> Bytes:
        out = np.empty((self.shape[0], self.row_bytes), np.uint8)
        if not out.size:
            return out
        packing, bits = self.packing, self.packing.grouping.bits
        first, stop = self.first_row, self.first_row + self.shape[0]
        scales, zeros = packing.read_scales(slice(first, stop)), self._zeros(slice(first, stop))
        headers = [to_half(scales, packing.scales)]
        if self.dtype == "q4_1":
            headers.append(to_half(-scales * zeros, packing.scales))
        words = mapped(packing.codes, "<u4")
        step = rows_for(_PIECE_WEIGHTS, self.shape[1])
        for start in range(0, len(out), step):
            piece = slice(start, start + step)
            codes = packing.read_codes(words, slice(first + start, min(first + start + step, stop)))
            if self.dtype == "float16":
                out[piece] = self._expand(codes, scales[piece], zeros[piece]).view(np.uint8)
            else:
                groups = packing.group_of_input[::BLOCK]
                to_blocks(codes, bits, [header[piece].take(groups, 1) for header in headers], out[piece])
        return out

    def _zeros(self, rows: slice) -> Bytes:
        packing = self.packing
        middle = 2 ** (packing.grouping.bits - 1)
        if packing.zeros is None:
            groups = packing.group_of_input.max() + 1
            return np.full((rows.stop - rows.start, groups), middle, np.uint8)
        zeros = packing.read_zeros(mapped(packing.zeros, "<u4"), rows)
        if packing.grouping.symmetric and (zeros != middle).any():
            raise CheckpointError(
                f"Tensor {packing.zeros.name!r} has zero points other than {middle}, "
                "but the checkpoint's settings say that it is symmetric."
            )
        return zeros

    def _expand(self, packed: Bytes, scales: NDArray[np.float32], zeros: Bytes) -> NDArray[np.float16]:
        packing, groups = self.packing, self.packing.group_of_input
        codes = unpack(packed, packing.grouping.bits)[:, : self.shape[1]]
        if packing.grouping.bits == 8:
            steps = codes.astype(np.int16) - zeros.take(groups, 1)
            return to_half(scales.take(groups, 1) * steps, packing.scales)
        # Rounding to float16 is slow, so each group's 16 values are rounded once and looked up.
        values = scales[..., None] * (np.arange(16, dtype=np.float32) - zeros[..., None])
        return look_up(to_half(values, packing.scales).reshape(len(codes), -1), codes + 16 * groups)


def grouped_ref(module: str, outputs: int, packing: Packing) -> GroupedRef:
    groups, (bits, _, symmetric, _) = packing.group_of_input, packing.grouping
    inputs = len(groups)
    dtype = "float16"
    if inputs % BLOCK == 0 and (groups.reshape(-1, BLOCK) == groups[::BLOCK, None]).all():
        dtype = {(4, True): "q4_0", (4, False): "q4_1", (8, True): "q8_0"}.get((bits, symmetric), dtype)
    nbytes = outputs * inputs // BY_DTYPE[dtype].block_values * BY_DTYPE[dtype].block_bytes
    codes = packing.codes
    return GroupedRef(
        f"{module}.weight", codes.path, codes.offset, nbytes, dtype, (outputs, inputs), packing=packing
    )


def read_groups(
    raw: RawTensors, name: str | None, inputs: int, grouping: Grouping
) -> tuple[NDArray[np.intp], int]:
    """Each input's group, from the tensor `name` if there is one, and the number of groups."""
    size = min(grouping.size or inputs, inputs)
    count = -(-inputs // size)
    if name is None or (name not in raw.left and not (grouping.reordered and count > 1)):
        return np.arange(inputs) // size, count
    groups = raw.take_indices(name, inputs)
    if groups.min() < 0 or groups.max() != count - 1:
        raise CheckpointError(
            f"Tensor {name!r} numbers its groups from {groups.min()} to {groups.max()}, "
            f"but the group size gives 0 to {count - 1}."
        )
    return groups, count


def covering(rows: slice, per_word: int) -> tuple[slice, slice]:
    """The words that hold some rows, and where those rows lie among the words' own."""
    first, skipped = divmod(rows.start, per_word)
    return slice(first, -(-rows.stop // per_word)), slice(skipped, skipped + rows.stop - rows.start)
