"""The method `fp8`, against the quantizer and dequantizer of transformers."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from tailrace import LLM
from tailrace.errors import CheckpointError, ConfigError
from tests.quantized.toys import UP, tensors_of
from tests.support.toy import edit_config, save_toy
from tests.support.truth import scored, transformers_logprobs

BLOCK = 16, 32
PROMPT = np.random.default_rng(0).integers(211, size=60).tolist()
PROJECTIONS = ("_proj.weight", "_mqa.weight", ".wk.weight", ".wq_b.weight", "_qkv.weight")


def quantize(weight, block=BLOCK):
    """Codes, scales that differ much from block to block, and what transformers reads back from them."""
    (rows, inputs), (height, width) = weight.shape, block
    # transformers takes only whole blocks.
    padded = torch.nn.functional.pad(weight, (0, -inputs % width, 0, -rows % height))
    grid = padded.shape[0] // height, padded.shape[1] // width
    scales = weight.abs().max() / 448 * (1 + 7 * torch.rand(grid))
    codes = (padded / torch.kron(scales, torch.ones(block))).to(torch.float8_e4m3fn)
    return codes[:rows, :inputs].contiguous(), scales, read_back(codes, scales)[:rows, :inputs].contiguous()


def read_back(codes, scales):
    return Fp8Dequantize(SimpleNamespace())._dequantize_one(codes, scales, torch.float32)


def save(folder, tensors, **settings):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    published = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    return edit_config(folder, quantization_config=published | settings)


def save_pair(tmp_path, family, with_table=False):
    """The published form, and a float32 checkpoint of the same values."""
    packed, floats = (save_toy(tmp_path / name, family) for name in ("packed", "floats"))
    tensors, values = (load_file(packed / "model.safetensors") for _ in range(2))
    for name in [name for name in tensors if name.endswith(PROJECTIONS) and "weights_proj" not in name]:
        tensors[name], tensors[f"{name}_scale_inv"], values[name] = quantize(tensors[name])
    for name in [name for name in tensors if ".shard_" in name and with_table]:
        tensors[f"{name.partition('.shard_')[0]}.weight_scale"] = torch.tensor([2**-7 * 1.5]).bfloat16()
        tensors[name] = (tensors[name] * 100).to(torch.float8_e4m3fn)
        values[name] = tensors[name].float() * 2**-7 * 1.5
    if family == "deepseek_v3":
        drafting = "model.layers.2.eh_proj.weight"
        tensors[drafting], tensors[f"{drafting}_scale_inv"], _ = quantize(torch.randn(72, 144))
    save_file(values, floats / "model.safetensors", {"format": "pt"})
    return save(packed, tensors, weight_block_size=BLOCK, modules_to_not_convert=["lm_head"]), floats


@pytest.fixture
def one_module(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["LlamaForCausalLM"]}))

    def tensor(codes, scales, leaf="weight_scale_inv", **settings):
        tensors = {f"{UP}.weight": codes, f"{UP}.{leaf}": scales, f"{UP}.activation_scale": torch.ones(())}
        (only,) = tensors_of(save(tmp_path, tensors, **settings)).values()
        return only

    return tensor


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3", "glm_moe_dsa", "qwen4_exp"])
def test_a_checkpoint_answers_as_its_dequantized_weights_do(tmp_path, family):
    packed, floats = save_pair(tmp_path, family)
    errors = {}
    for dtype in "float32", "auto":
        with LLM(packed, skip_tokenizer_init=True, dtype=dtype) as llm:
            ids, (rows, tokens, ours) = scored(llm, PROMPT)
        errors[dtype] = np.abs(ours - (truth := transformers_logprobs(floats, ids)[rows, tokens]))
    in_bfloat16 = np.abs(transformers_logprobs(floats, ids, "bfloat16")[rows, tokens] - truth)
    assert errors["float32"].max() < 1e-3 and errors["auto"].mean() < in_bfloat16.mean()


def test_the_shards_of_an_ngram_table_share_a_scale(tmp_path):
    packed, floats = save_pair(tmp_path, "qwen4_exp", with_table=True)
    shard = "model.layers.0.ple.ple_embedding.ngram_embedding.shard_3.weight"
    np.testing.assert_equal(tensors_of(packed)[shard].read(), tensors_of(floats)[shard].read())
    with LLM(packed, skip_tokenizer_init=True, dtype="float32", device="cpu") as llm:
        ids, (rows, tokens, ours) = scored(llm, PROMPT)
    assert np.abs(ours - transformers_logprobs(floats, ids)[rows, tokens]).max() < 1e-3


def test_any_rows_read_as_in_transformers(one_module):
    codes, scales, values = quantize(torch.randn(300, 700), (128, 128))
    tensor = one_module(codes, scales)  # The block has this size unless the config says otherwise.
    for start, stop in (0, 300), (5, 6), (127, 129), (128, 256), (250, 300), (128, 128), (300, 300):
        np.testing.assert_equal(tensor.rows(start, stop).read(), values[start:stop].numpy())
    inner = tensor.rows(100, 290).rows(20, 170)
    np.testing.assert_equal(inner.expanded("float16"), values[120:270].half().numpy())


@pytest.mark.parametrize("dtype", [torch.float8_e8m0fnu, torch.uint8, torch.bfloat16])
def test_scales_that_are_powers_of_two(one_module, dtype):
    codes, exponents = torch.randn(32, 64).to(torch.float8_e4m3fn), torch.tensor([[120, 127], [130, 125]])
    scales = exponents.byte().view(dtype) if dtype.itemsize == 1 else (2.0 ** (exponents - 127)).to(dtype)
    tensor = one_module(codes, scales, weight_block_size=BLOCK, scale_fmt="ue8m0")
    np.testing.assert_equal(tensor.read(), read_back(codes, scales).numpy())


@pytest.mark.parametrize(
    ("leaf", "settings"), [("weight_scale", {}), ("weight_scale_inv", {"weight_block_size": None})]
)
def test_one_scale_for_a_whole_matrix(one_module, leaf, settings):
    codes, scale = torch.randn(200, 64).to(torch.float8_e4m3fn), torch.tensor(0.3)
    np.testing.assert_equal(
        one_module(codes, scale, leaf, **settings).read(), read_back(codes, scale).numpy()
    )


@pytest.mark.parametrize(
    ("scales", "leaf", "message"),
    [
        (torch.ones(2, 2), "weight_scale_inv", r"has shape \[2, 2\].*calls for \[3, 2\]"),
        (torch.ones(()), "weight_scale", "lacks the tensor .*weight_scale_inv"),
        (
            torch.full((3, 2), torch.nan),
            "weight_scale_inv",
            "weight_scale_inv' has a scale that is not finite",
        ),
        (torch.full((3, 2), 255, dtype=torch.uint8), "weight_scale_inv", "not finite"),
        (torch.full((3, 2), 200.0), "weight_scale_inv", "beyond float16"),
    ],
)
def test_bad_scales_are_named(one_module, scales, leaf, message):
    codes = torch.ones(40, 64).to(torch.float8_e4m3fn)
    with pytest.raises(CheckpointError, match=message):
        one_module(codes, scales, leaf, weight_block_size=BLOCK).expanded("float16")


def test_it_is_not_quantized_again(tmp_path):
    with pytest.raises(ConfigError, match="already"):
        LLM(save_pair(tmp_path, "qwen3")[0], skip_tokenizer_init=True, quantization="q8_0")
