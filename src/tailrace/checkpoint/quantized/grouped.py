"""Integer weights with a scale and a zero point for each group, in the layouts of AWQ and GPTQ."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from tailrace.checkpoint.files import Settings
from tailrace.checkpoint.quantized.raw import (
    BLOCK,
    FLOATS,
    WORDS,
    Bytes,
    Form,
    Grouping,
    ModuleSettings,
    RawTensors,
    group_size,
    look_up,
    mapped,
    pair_up,
    require,
    rows_for,
    to_blocks,
    to_half,
    unpack,
    word,
)
from tailrace.checkpoint.tensor import BY_DTYPE, TensorRef, as_floats
from tailrace.errors import CheckpointError

# Work is done in pieces that stay in the processor's cache.
_PIECE_WEIGHTS = 2**19

# The output that each four bits of a word belong to, from the lowest.
_OUTPUTS = np.array([0, 2, 4, 6, 1, 3, 5, 7])

_ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}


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
    groups = packing.group_of_input
    inputs = len(groups)
    dtype = "float16"
    if inputs % BLOCK == 0 and (groups.reshape(-1, BLOCK) == groups[::BLOCK, None]).all():
        dtype = packing.grouping.block_format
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


class Awq:
    marks: tuple[str, ...] = ("qweight", "qzeros")

    def __init__(self, settings: Settings) -> None:
        for key in ("version", "format", "checkpoint_format"):
            word(settings, key, "gemm")
        # Other backends are only kernels, but this one has a layout of its own.
        if settings.get("backend") == "llm-awq":
            require(settings.origin, "backend", "llm-awq", "autoawq")
        self._settings = ModuleSettings(settings)
        for each in self._settings.all():
            _grouping(each)

    def derive(self, raw: RawTensors, module: str) -> TensorRef:
        grouping = _grouping(self._settings.of(module))
        codes = raw.take(f"{module}.qweight", WORDS)
        inputs, words = codes.shape
        if inputs % 2:
            raise CheckpointError(f"Tensor {codes.name!r} has {inputs} inputs, which is not an even number.")
        groups, count = read_groups(raw, None, inputs, grouping)
        scales = raw.take(f"{module}.scales", FLOATS, (count, 8 * words))
        zeros = raw.take(f"{module}.qzeros", WORDS, (count, words))
        return grouped_ref(module, 8 * words, _AwqPacking(grouping, groups, codes, scales, zeros))

    def form_of(self, module: str) -> Form | None:
        return None if self._settings.excludes(module) else _grouping(self._settings.of(module)).form


def _grouping(settings: Settings) -> Grouping:
    require(settings.origin, "bits", settings.value("bits", int, 4), 4)
    symmetric = not settings.value("zero_point", bool, True) and settings.value("sym", bool, True)
    return Grouping(4, group_size(settings, 128), symmetric, reordered=False)


class _AwqPacking(Packing):
    def read_codes(self, words: NDArray[np.uint32], rows: slice) -> Bytes:
        columns, wanted = covering(rows, 8)
        by_output = np.ascontiguousarray(words[:, columns]).T.copy()
        out = np.empty((len(by_output), 8, len(words) // 2), np.uint8)
        for half, pairs in enumerate(pair_up(by_output[:, 0::2], by_output[:, 1::2])):
            for byte, output in enumerate(_OUTPUTS[half::2]):
                out[:, output] = pairs[:, byte::4]
        return out.reshape(-1, out.shape[2])[wanted]

    def read_zeros(self, words: NDArray[np.uint32], rows: slice) -> Bytes:
        columns, wanted = covering(rows, 8)
        zeros = unpack(words[:, columns].view(np.uint8), 4).reshape(len(words), -1, 8)
        return zeros[..., _OUTPUTS.argsort()].reshape(len(words), -1)[:, wanted].T.copy()


class Gptq:
    marks: tuple[str, ...] = ("qweight", "qzeros")

    def __init__(self, settings: Settings) -> None:
        formats = {word(settings, key, "gptq", "gptq_v2") for key in ("checkpoint_format", "format")} - {None}
        if len(formats) > 1:
            raise CheckpointError(f"{settings.origin} has a checkpoint_format and a format that disagree.")
        self._is_v1 = "gptq_v2" not in formats
        self._settings = ModuleSettings(settings)
        for each in self._settings.all():
            _grouping_gptq(each)

    def derive(self, raw: RawTensors, module: str) -> TensorRef:
        grouping = _grouping_gptq(self._settings.of(module))
        per_word = 32 // grouping.bits
        codes = raw.take(f"{module}.qweight", WORDS)
        inputs, outputs = codes.shape[0] * per_word, codes.shape[1]
        groups, count = read_groups(raw, f"{module}.g_idx", inputs, grouping)
        scales = raw.take(f"{module}.scales", FLOATS, (count, outputs))
        zeros = raw.take(f"{module}.qzeros", WORDS, (count, -(-outputs // per_word)))
        return grouped_ref(module, outputs, _GptqPacking(grouping, groups, codes, scales, zeros, self._is_v1))

    def form_of(self, module: str) -> Form | None:
        return None if self._settings.excludes(module) else _grouping_gptq(self._settings.of(module)).form


def _grouping_gptq(settings: Settings) -> Grouping:
    require(settings.origin, "bits", bits := settings.value("bits", int | float), 4, 8)
    reordered = settings.value("desc_act", bool | None, None) and not settings.get("static_groups")
    return Grouping(int(bits), group_size(settings, -1), settings.value("sym", bool, True), bool(reordered))


@dataclass(frozen=True, eq=False)
class _GptqPacking(Packing):
    is_v1: bool

    def read_codes(self, words: NDArray[np.uint32], rows: slice) -> Bytes:
        # Gathered first: transposing straight from the file's long rows misses the cache at every word.
        return np.ascontiguousarray(words[:, rows]).T.copy().view(np.uint8)

    def read_zeros(self, words: NDArray[np.uint32], rows: slice) -> Bytes:
        bits = self.grouping.bits
        columns, wanted = covering(rows, 32 // bits)
        # Version 1 stores each zero point less one. GPTQModel subtracts from the whole word, so that a
        # zero point of 0 borrows from its neighbour, and only adding to the whole word gives both back.
        zeros = words[:, columns] + np.uint32(_ONE_IN_EACH_CODE[bits] * self.is_v1)
        return unpack(zeros.view(np.uint8), bits)[:, wanted].T.copy()
