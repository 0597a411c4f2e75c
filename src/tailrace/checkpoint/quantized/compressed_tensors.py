"""The compressed-tensors format, which llm-compressor writes: FP8, FP4, and packed integers."""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tailrace.checkpoint.files import Settings
from tailrace.checkpoint.quantized.fp4 import mxfp4_ref, nvfp4_ref
from tailrace.checkpoint.quantized.fp8 import Block, block_fp8_ref, fp8_ref
from tailrace.checkpoint.quantized.grouped import Packing, covering, grouped_ref, read_groups
from tailrace.checkpoint.quantized.raw import (
    E4M3,
    FLOATS,
    WORDS,
    Bytes,
    Exclusions,
    Form,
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
# Each format of 4-bit floats, with the size of its groups.
_FP4 = {"nvfp4-pack-quantized": 16, "mxfp4-pack-quantized": 32}
_FORMATS = ("float-quantized", "naive-quantized", _PACKED, *_FP4)
_MIXED = "mixed-precision"


class _Rule(NamedTuple):
    form: Form
    grouping: Grouping | None = None
    """For integers."""
    quantizes_inputs: bool = False


class CompressedTensors:
    marks: tuple[str, ...] = ("weight_packed", "weight_scale", E4M3)

    def __init__(self, settings: Settings) -> None:
        require_unset(settings, "transform_config", "quantization_config")
        # With the format "dense", the section only reports how many weights happen to be zero.
        word(section(settings, "sparsity_config"), "format", "dense")
        self._by_name: dict[str, _Rule] = {}
        self._by_pattern: dict[re.Pattern[str], _Rule] = {}
        self._ignored = Exclusions(settings, "ignore")
        groups = section(settings, "config_groups")
        for name in groups:
            group = Settings(section(groups, name), f"{name} of {settings.origin}")
            if not section(group, "weights"):  # Only attention's inputs were calibrated.
                continue
            format = word(group, "format", *_FORMATS) or word(settings, "format", *_FORMATS, _MIXED)
            rule = _read_rule(group, format)
            for target in group.value("targets", list[str]):
                if target.startswith("re:"):
                    self._by_pattern[pattern(group.origin, target[3:])] = rule
                else:
                    self._by_name[target] = rule

    def derive(self, raw: RawTensors, module: str) -> TensorRef:
        if (rule := self._rule_of(module)) is None:
            raise CheckpointError(f"Module {module!r} is quantized, but none of config_groups targets it.")
        (format, block), grouping, quantizes_inputs = rule
        # Early versions saved the zero points of symmetric weights too.
        zeros = raw.left.get(f"{module}.weight_zero_point")
        if (grouping is None or grouping.symmetric) and zeros is not None and not zeros.stored().any():
            del raw.left[zeros.name]
        if grouping is not None:
            return _packed_ref(raw, module, grouping)
        if format == "nvfp4":
            return nvfp4_ref(raw, module, "weight_packed", "weight_global_scale", divides=True)
        if format == "mxfp4":
            return mxfp4_ref(raw, module, f"{module}.weight_packed", f"{module}.weight_scale")
        if block is not None:
            return block_fp8_ref(raw, module, block, f"{module}.weight_scale")
        return fp8_ref(raw, module, quantizes_inputs=quantizes_inputs)

    def form_of(self, module: str) -> Form | None:
        rule = None if module in self._ignored else self._rule_of(module)
        return rule.form if rule else None

    def _rule_of(self, module: str) -> _Rule | None:
        """A module's name wins over a pattern, and that over its class."""
        matched = [names for names in self._by_pattern if names.match(module)]
        return (
            self._by_name.get(module)
            or (self._by_pattern[min(matched, key=lambda names: names.pattern)] if matched else None)
            or self._by_name.get("Embedding" if module.endswith("embed_tokens") else "Linear")
        )


def _read_rule(group: Settings, format: str | None) -> _Rule:
    weights, inputs = section(group, "weights"), section(group, "input_activations")
    require_unset(group, "output_activations")
    require_unset(weights, "dynamic")
    kind, bits = weights.value("type", str, "int").lower(), weights.value("num_bits", int, 8)
    symmetric, size = weights.value("symmetric", bool, True), group_size(weights, -1)
    if format == _PACKED:
        require_unset(group, "input_activations")
        require_unset(weights, "block_structure")
        require(weights.origin, "type", kind, "int")
        require(weights.origin, "num_bits", bits, 4, 8)
        word(weights, "strategy", "group", "channel")
        reordered = weights.get("actorder") in (True, "group", "dynamic")
        grouping = Grouping(bits, size, symmetric, reordered)
        return _Rule(grouping.form, grouping)
    require(weights.origin, "symmetric", symmetric, True)
    if format in _FP4:  # Its activations are never rounded, whatever the group says of them.
        require(weights.origin, "type", kind, "float")
        require(weights.origin, "num_bits", bits, 4)
        require(weights.origin, "group_size", size, _FP4[format])
        return _Rule(Form(format.partition("-")[0]))
    strategy = word(weights, "strategy", "tensor", "channel", "block")
    require(weights.origin, "group_size", size, None)
    for numbers in filter(None, (weights, inputs)):
        require(numbers.origin, "type", numbers.value("type", str, "int").lower(), "float")
        require(numbers.origin, "num_bits", numbers.value("num_bits", int, 8), 8)
    if strategy == "block" or weights.get("block_structure"):
        return _Rule(Form("block_fp8", weights.value("block_structure", Block)))
    return _Rule(Form("fp8"), quantizes_inputs=bool(inputs))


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
