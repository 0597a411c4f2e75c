"""The layout of AutoGPTQ and GPTQModel: a column for each output, and several inputs in each word."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tailrace.checkpoint.quantized.bits import Bytes, unpack
from tailrace.checkpoint.quantized.grouped import Packing, covering, grouped_ref, read_groups
from tailrace.checkpoint.quantized.options import Grouping, ModuleSettings, group_size, require, word
from tailrace.checkpoint.quantized.raw import FLOATS, WORDS, RawTensors
from tailrace.checkpoint.settings import Settings
from tailrace.checkpoint.tensor import TensorRef
from tailrace.errors import CheckpointError

_ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}


class Gptq:
    marks: tuple[str, ...] = ("qweight", "qzeros")

    def __init__(self, settings: Settings) -> None:
        formats = {word(settings, key, "gptq", "gptq_v2") for key in ("checkpoint_format", "format")} - {None}
        if len(formats) > 1:
            raise CheckpointError(f"{settings.origin} has a checkpoint_format and a format that disagree.")
        self._is_v1 = "gptq_v2" not in formats
        self._settings = ModuleSettings(settings)
        for each in self._settings.all():
            _grouping(each)

    def derive(self, raw: RawTensors, module: str) -> TensorRef:
        grouping = _grouping(self._settings.of(module))
        per_word = 32 // grouping.bits
        codes = raw.take(f"{module}.qweight", WORDS)
        inputs, outputs = codes.shape[0] * per_word, codes.shape[1]
        groups, count = read_groups(raw, f"{module}.g_idx", inputs, grouping)
        scales = raw.take(f"{module}.scales", FLOATS, (count, outputs))
        zeros = raw.take(f"{module}.qzeros", WORDS, (count, -(-outputs // per_word)))
        return grouped_ref(module, outputs, _GptqPacking(grouping, groups, codes, scales, zeros, self._is_v1))


def _grouping(settings: Settings) -> Grouping:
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
