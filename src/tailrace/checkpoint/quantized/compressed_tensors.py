"""The compressed-tensors format, which llm-compressor writes: FP8, and integers packed along each row."""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tailrace.checkpoint.files import Settings
from tailrace.checkpoint.quantized.fp8 import STORED_TYPE, fp8_ref
from tailrace.checkpoint.quantized.grouped import Packing, covering, grouped_ref, read_groups
from tailrace.checkpoint.quantized.raw import (
    FLOATS,
    WORDS,
    Bytes,
    Grouping,
    RawTensors,
    group_size,
    pattern,
    require,
    require_unset,
    section,
    unpack,
    word,
)
from tailrace.checkpoint.tensor import TensorRef
from tailrace.errors import CheckpointError

_PACKED = "pack-quantized"
_FORMATS = ("float-quantized", "naive-quantized", _PACKED)


class _Rule(NamedTuple):
    grouping: Grouping | None
    """None for FP8."""
    quantizes_inputs: bool


class CompressedTensors:
    marks: tuple[str, ...] = ("weight_packed", "weight_scale", STORED_TYPE)

    def __init__(self, settings: Settings) -> None:
        require_unset(settings, "transform_config", "quantization_config")
        # With the format "dense", the section only reports how many weights happen to be zero.
        word(section(settings, "sparsity_config"), "format", "dense")
        self._by_name: dict[str, _Rule] = {}
        self._by_pattern: dict[re.Pattern[str], _Rule] = {}
        groups = section(settings, "config_groups")
        for name in groups:
            group = Settings(section(groups, name), f"{name} of {settings.origin}")
            if not section(group, "weights"):  # Only attention's inputs were calibrated.
                continue
            rule = _read_rule(group, word(group, "format", *_FORMATS) or word(settings, "format", *_FORMATS))
            for target in group.value("targets", list[str]):
                if target.startswith("re:"):
                    self._by_pattern[pattern(group.origin, target[3:])] = rule
                else:
                    self._by_name[target] = rule

    def derive(self, raw: RawTensors, module: str) -> TensorRef:
        grouping, quantizes_inputs = self._rule_of(module)
        # Early versions saved the zero points of symmetric weights too.
        zeros = raw.left.get(f"{module}.weight_zero_point")
        if (grouping is None or grouping.symmetric) and zeros is not None and not zeros.stored().any():
            del raw.left[zeros.name]
        if grouping is None:
            return fp8_ref(raw, module, quantizes_inputs=quantizes_inputs)
        return _packed_ref(raw, module, grouping)

    def _rule_of(self, module: str) -> _Rule:
        """A module's name wins over a pattern, and that over its class."""
        matched = [names for names in self._by_pattern if names.match(module)]
        rule = (
            self._by_name.get(module)
            or (self._by_pattern[min(matched, key=lambda names: names.pattern)] if matched else None)
            or self._by_name.get("Embedding" if module.endswith("embed_tokens") else "Linear")
        )
        if rule is None:
            raise CheckpointError(f"Module {module!r} is quantized, but none of config_groups targets it.")
        return rule


def _read_rule(group: Settings, format: str | None) -> _Rule:
    weights, inputs = section(group, "weights"), section(group, "input_activations")
    require_unset(group, "output_activations")
    require_unset(weights, "block_structure", "dynamic")
    kind, bits = weights.value("type", str, "int").lower(), weights.value("num_bits", int, 8)
    symmetric, size = weights.value("symmetric", bool, True), group_size(weights, -1)
    if format == _PACKED:
        require_unset(group, "input_activations")
        require(weights.origin, "type", kind, "int")
        require(weights.origin, "num_bits", bits, 4, 8)
        word(weights, "strategy", "group", "channel")
        reordered = weights.get("actorder") in (True, "group", "dynamic")
        return _Rule(Grouping(bits, size, symmetric, reordered), quantizes_inputs=False)
    word(weights, "strategy", "tensor", "channel")
    require(weights.origin, "group_size", size, None)
    require(weights.origin, "symmetric", symmetric, True)
    for numbers in filter(None, (weights, inputs)):
        require(numbers.origin, "type", numbers.value("type", str, "int").lower(), "float")
        require(numbers.origin, "num_bits", numbers.value("num_bits", int, 8), 8)
    return _Rule(None, quantizes_inputs=bool(inputs))


def _packed_ref(raw: RawTensors, module: str, grouping: Grouping) -> TensorRef:
    per_word = 32 // grouping.bits
    codes = raw.take(f"{module}.weight_packed", WORDS)
    outputs, inputs = raw.take_indices(f"{module}.weight_shape", 2).tolist()
    if codes.shape != (outputs, -(-inputs // per_word)):
        raise CheckpointError(
            f"Tensor {codes.name!r} has shape {list(codes.shape)}, which does not hold the "
            f"{[outputs, inputs]} weights of {grouping.bits} bits that weight_shape and the config call for."
        )
    groups, count = read_groups(raw, f"{module}.weight_g_idx", inputs, grouping)
    scales = raw.take(f"{module}.weight_scale", FLOATS, (outputs, count))
    zeros = None
    if not grouping.symmetric:
        zeros = raw.take(f"{module}.weight_zero_point", WORDS, (-(-outputs // per_word), count))
    return grouped_ref(module, outputs, _RowPacking(grouping, groups, codes, scales, zeros))


class _RowPacking(Packing):
    """Codes and zero points are signed, but both are stored plus half their range, which cancels."""

    def read_codes(self, words: NDArray[np.uint32], rows: slice) -> Bytes:
        return words[rows].copy().view(np.uint8)

    def read_zeros(self, words: NDArray[np.uint32], rows: slice) -> Bytes:
        lines, wanted = covering(rows, 32 // self.grouping.bits)
        return unpack(words[lines].T.copy().view(np.uint8), self.grouping.bits)[:, wanted].T.copy()

    def read_scales(self, rows: slice) -> NDArray[np.float32]:
        return self.scales.rows(rows.start, rows.stop).read()
