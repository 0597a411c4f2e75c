"""Each library's checkpoints, against that library's own dequantized weights."""

import os

import numpy as np
import pytest
import torch

from tailrace import LLM, ConfigError
from tailrace.checkpoint import Fp8Ref
from tailrace.checkpoint.quantized import grouped
from tailrace.checkpoint.quantized import raw as scratch
from tests.quantized.toys import FILES, TOYS, UP, dequantized, edited, raw, tensors_of, truth
from tests.support.toy import save_toy
from tests.support.truth import scored, transformers_logprobs

PROMPT = np.random.default_rng(0).integers(72, size=60).tolist()


def answer(folder, **options):
    with LLM(folder, skip_tokenizer_init=True, **options) as llm:
        return scored(llm, PROMPT, new_tokens=5)


@pytest.mark.parametrize("toy", TOYS)
def test_weights_read_as_their_library_reads_them(toy):
    tensors, expected = tensors_of(FILES / toy), truth(toy)
    assert {name for name, tensor in tensors.items() if tensor.is_derived} == set(expected)
    assert all(name.endswith((".weight", ".bias")) for name in tensors)
    assert {tensors[name].dtype for name in expected} == TOYS[toy]
    # compressed-tensors rounds to bfloat16. One code of 8 bits is at least 4e-3 of the largest weight.
    rounding = 2**-8 if toy.startswith("compressed") else 0
    for name, weight in expected.items():
        np.testing.assert_allclose(tensors[name].read(), weight, rounding, 1e-3 * weight.max(), err_msg=name)


@pytest.mark.parametrize("toy", TOYS)
def test_answers_are_those_of_transformers(tmp_path, toy):
    source = dequantized(tmp_path, toy)
    # Integer products round their activations to 8 bits. A float32 copy shows the weights alone.
    for options, mean in (({}, 0.05), ({"dtype": "float32"}, 0.01)):
        ids, (rows, tokens, ours) = answer(FILES / toy, **options)
        assert np.abs(ours - transformers_logprobs(source, ids)[rows, tokens]).mean() < mean


@pytest.mark.parametrize("toy", TOYS)
def test_any_slice_of_rows_has_the_bytes_of_the_whole(toy):
    for tensor in map(tensors_of(FILES / toy).get, truth(toy)):
        whole = tensor.stored()
        assert whole.flags.writeable and whole.dtype == np.uint8
        assert (len(whole), whole.size) == (tensor.shape[0], tensor.nbytes)
        part = tensor.rows(3, 30).rows(2, 22)
        np.testing.assert_equal(part.stored(), whole[5:25])
        np.testing.assert_equal(part.read(), tensor.read()[5:25])
        assert tensor.rows(7, 8).read().shape == (1, tensor.shape[1])
        assert tensor.rows(7, 7).read().shape == (0, tensor.shape[1])


@pytest.mark.parametrize("toy", ["awq", "gptq4_act_order", "compressed_integers", "modelopt_channels"])
def test_the_size_of_pieces_and_batches_changes_nothing(monkeypatch, toy):
    expected = answer(FILES / toy)
    monkeypatch.setattr(scratch, "BATCH_BYTES", 1)
    monkeypatch.setattr(scratch, "rows_for", lambda *_: 20)
    monkeypatch.setattr(grouped, "rows_for", lambda *_: 7)
    np.testing.assert_equal(answer(FILES / toy), expected)


def test_the_scratch_file_is_closed_after_a_load():
    with LLM(FILES / "awq", skip_tokenizer_init=True):
        communicator = [os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")]
    assert not [link for link in communicator if "memfd:weights" in link]


def test_a_python_without_memfd_loads_too(monkeypatch):
    expected = answer(FILES / "awq")
    monkeypatch.delattr(os, "memfd_create", raising=False)
    np.testing.assert_equal(answer(FILES / "awq"), expected)


def test_fp8_keeps_its_bytes_and_tells_its_scales_and_inputs():
    tensors, stored = tensors_of(FILES / "compressed_fp8"), raw("compressed_fp8")
    for name in truth("compressed_fp8"):
        tensor = tensors[name]
        assert isinstance(tensor, Fp8Ref)
        assert tensor.quantizes_inputs == ("o_proj" not in name)
        np.testing.assert_equal(tensor.arrays().codes, stored[name].view(torch.uint8).numpy())
        scales = stored[f"{name}_scale"].float().view(-1).expand(tensor.shape[0]).numpy()
        np.testing.assert_array_equal(tensor.rows(4, 9).arrays().scales[:, 0], scales[4:9], strict=True)


def test_every_fp8_byte_has_the_value_that_torch_gives_it(tmp_path):
    codes = torch.arange(96 * 64).to(torch.uint8).view(96, 64).view(torch.float8_e4m3fn)
    changes = {f"{UP}.weight": codes, f"{UP}.weight_scale": torch.tensor(1.0)}
    tensor = tensors_of(edited(tmp_path, "modelopt", tensors=changes))[f"{UP}.weight"]
    np.testing.assert_equal(tensor.read(), codes.float().numpy())


@pytest.mark.parametrize(("toy", "dtype"), [("awq", "q4_1"), ("modelopt", "fp8")])
def test_quantizing_again_is_refused(toy, dtype):
    with pytest.raises(ConfigError, match=f"already {dtype}"):
        answer(FILES / toy, quantization="q8_0")


@pytest.mark.parametrize("toy", ["gptq4_act_order", "gptq8_zeros"])
def test_weights_held_as_float16_are_not_quantized_again(toy):
    with pytest.raises(ConfigError, match="already quantized"):
        answer(FILES / toy, quantization="q4_0")


def test_a_settings_file_left_beside_plain_weights_is_passed_over(tmp_path):
    folder = save_toy(tmp_path)
    expected = answer(folder)
    (folder / "quantize_config.json").write_text('{"bits": 3}')
    np.testing.assert_equal(answer(folder), expected)
