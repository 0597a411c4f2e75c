"""Tensors that do not fit their checkpoint's quantization."""

import os

import pytest
import torch

from tailrace import LLM, CheckpointError
from tests.quantized.toys import UP, edited, raw, tensors_of


def integers(*shape, value=0):
    return torch.full(shape, value, dtype=torch.int32)


@pytest.mark.parametrize(
    ("toy", "leaf", "tensor", "message"),
    [
        ("awq", "qweight", None, "lacks the tensor '{}'"),
        ("awq", "qzeros", None, "lacks the tensor '{}'"),
        ("awq", "scales", None, "lacks the tensor '{}'"),
        ("awq", "qweight", torch.zeros(64, 12), "'{}' is float32.*I32"),
        ("awq", "qweight", integers(64), r"'{}' has shape \[64\].*a matrix"),
        ("awq", "qweight", integers(0, 12), r"'{}' has shape \[0, 12\]"),
        ("awq", "scales", torch.ones(96, 2), r"'{}' has shape \[96, 2\].*\[2, 96\]"),
        ("awq", "scales", torch.full((2, 96), torch.nan), "'{}' has a scale that is not finite"),
        ("awq", "scales", torch.full((2, 96), 1e5), "'{}'.*beyond float16"),
        ("awq", "weight", torch.ones(96, 64), "both '{}' and"),
        ("gptq4", "qzeros", integers(1, 12), "'{}' has zero points other than 8"),
        ("gptq4", "bias", torch.ones(96), "not call for: '{}'"),
        ("gptq4", "g_idx", integers(64, value=1), "'{}' numbers its groups from 1 to 1"),
        ("gptq4", "g_idx", integers(64, value=-1), "'{}' numbers its groups from -1"),
        ("gptq4", "g_idx", integers(32), r"'{}' has shape \[32\]"),
        ("gptq4_act_order", "g_idx", None, "lacks the tensor '{}'"),
        ("modelopt", "weight_scale", None, "lacks the tensor '{}'"),
        ("modelopt", "weight_scale", torch.ones(3, 2), r"'{}' has shape \[3, 2\]"),
        ("modelopt", "weight_scale", torch.tensor(torch.inf), "'{}' has a scale that is not finite"),
        ("modelopt", "weight", torch.ones(96, 64), "'{}' is float32.*F8_E4M3"),
        ("modelopt", "weight", torch.ones(96, 64).to(torch.float8_e5m2), "'{}' is F8_E5M2"),
        ("modelopt", "weight", torch.ones(96, 32).to(torch.float8_e4m3fn), r"'{}' has shape \[96, 32\]"),
        ("modelopt", "pre_quant_scale", torch.ones(64), "not call for: '{}'"),
        ("compressed_fp8", "weight_zero_point", torch.ones(1), "not call for: '{}'"),
        ("compressed_integers", "weight_zero_point", None, "lacks the tensor '{}'"),
        ("compressed_integers", "weight_shape", None, "lacks the tensor '{}'"),
        ("compressed_integers", "weight_packed", integers(96, 16), r"'{}' has shape \[96, 16\]"),
    ],
)
def test_wrong_tensor_is_named(tmp_path, toy, leaf, tensor, message):
    with pytest.raises(CheckpointError, match=message.format(name := f"{UP}.{leaf}")):
        LLM(edited(tmp_path, toy, tensors={name: tensor}), skip_tokenizer_init=True)


def test_zeros_saved_for_symmetric_weights_are_passed_over(tmp_path):
    name = f"{UP}.weight_zero_point"
    assert name not in raw("compressed_fp8")
    assert name not in tensors_of(edited(tmp_path, "compressed_fp8", tensors={name: torch.zeros(1)}))


@pytest.mark.parametrize("toy", ["awq", "modelopt"])
def test_a_file_that_shrinks_after_it_is_opened_is_named(tmp_path, toy):
    tensor = tensors_of(edited(tmp_path, toy))[f"{UP}.weight"]
    os.truncate(tensor.path, 100)
    with pytest.raises(CheckpointError, match="cut short"):
        tensor.stored()
