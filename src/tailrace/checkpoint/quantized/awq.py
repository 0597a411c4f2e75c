"""AutoAWQ's GEMM layout: a row for each input, and eight outputs in each word."""

import numpy as np
from numpy.typing import NDArray

from tailrace.checkpoint.quantized.bits import Bytes, pair_up, unpack
from tailrace.checkpoint.quantized.grouped import Packing, covering, grouped_ref, read_groups
from tailrace.checkpoint.quantized.options import Grouping, ModuleSettings, group_size, require, word
from tailrace.checkpoint.quantized.raw import FLOATS, WORDS, RawTensors
from tailrace.checkpoint.settings import Settings
from tailrace.checkpoint.tensor import TensorRef
from tailrace.errors import CheckpointError

# The output that each four bits of a word belong to, from the lowest.
_OUTPUTS = np.array([0, 2, 4, 6, 1, 3, 5, 7])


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
