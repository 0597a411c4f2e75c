"""Quantized checkpoints keep their formats, and give the logits of their dequantized weights."""

import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tailrace import LLM
from tailrace.backends.autodeploy import weights
from tailrace.backends.autodeploy.matrices import Matrices
from tests.autodeploy.sweep import serve
from tests.autodeploy.toys import save_toy
from tests.models.test_families import save_mxfp4
from tests.quantized.toys import FILES, dequantized, weights_of
from tests.support.adapters import prompt
from tests.support.toy import edit_config
from tests.support.truth import scored, transformers_logprobs

EXPERT = re.compile(r"layers\.\d\.ffn\.experts\.\d\.w[123]\.weight")
IN_FP8 = re.compile(
    r"layers\.\d\.(attn\.(indexer\.)?w(q_a|q_b|kv|o_a|o_b)|ffn\.shared_experts\.w[123])\.weight"
)


def errors(folder, reference, **options):
    """Of logprobs against transformers in float32, and the start-up summary."""
    with serve(folder, **options) as llm:
        ids, (rows, tokens, logprobs) = scored(llm, prompt(26), new_tokens=2)
        summary = llm._service.info.summary
    return np.abs(logprobs - transformers_logprobs(reference, ids)[rows, tokens]), summary


def powers_of_two(low, high, *shape):
    return torch.randint(127 + low, 127 + high, shape, dtype=torch.uint8).view(torch.float8_e8m0fnu)


@pytest.fixture(scope="module")
def deepseek_v4(tmp_path_factory):
    """As DeepSeek-V4-Flash is published: FP8 in blocks, experts in FP4, and a `.scale` beside each."""
    folder = tmp_path_factory.mktemp("deepseek_v4")
    sizes = dict.fromkeys(("hidden_size", "moe_intermediate_size", "q_lora_rank", "o_lora_rank"), 128)
    sizes |= {"head_dim": 128, "index_head_dim": 16, "o_groups": 2, "n_routed_experts": 4}
    layers = {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1}
    save_toy("deepseek_v4", folder, **sizes, **layers, qk_rope_head_dim=8)
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        name = name.removeprefix("model.").replace("embed_tokens", "embed")
        name = name.replace("hc_head.hc_", "hc_head_").replace(".attn.norm.", ".attn.kv_norm.")
        scale = name.removesuffix("weight") + "scale"
        if EXPERT.fullmatch(name):
            tensors[scale] = powers_of_two(-6, -4, len(tensor), tensor.shape[1] // 32)
            tensor = torch.randint(-128, 128, (len(tensor), tensor.shape[1] // 2), dtype=torch.int8)
        elif IN_FP8.fullmatch(name):
            tensors[scale] = powers_of_two(-9, -7, *(side // 128 for side in tensor.shape))
            tensor = (tensor * 200).to(torch.float8_e4m3fn)
        elif name.endswith("tid2eid"):
            tensor = torch.rand(len(tensor), 4).argsort()[:, :2].contiguous()
        tensors[name] = tensor
    published = {
        "embed.weight",
        "head.weight",
        "hc_head_fn",
        "layers.0.attn.wo_a.scale",
        "layers.1.hc_ffn_fn",
    }
    assert (
        published | {"layers.2.ffn.experts.3.w3.scale", "layers.1.attn.indexer.wq_b.scale"} <= tensors.keys()
    )
    tensors["mtp.0.attn.wkv.weight"] = tensors["layers.0.attn.wkv.weight"].clone()
    tensors["mtp.0.attn.wkv.scale"] = tensors["layers.0.attn.wkv.scale"].clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "scale_fmt": "ue8m0"}
    return edit_config(
        folder, expert_dtype="fp4", quantization_config=scheme | {"weight_block_size": [128] * 2}
    )


def test_deepseek_v4_in_float32(deepseek_v4):
    assert errors(deepseek_v4, deepseek_v4, dtype="float32")[0].max() < 1e-3


def test_deepseek_v4_is_served_packed_and_no_quantized_matrix_is_read_whole(deepseek_v4, monkeypatch):
    read_whole, read = set(), Matrices.read

    def watched(matrices, *arguments, **keywords):
        read_whole.update(ref.dtype for ref in matrices.refs)
        return read(matrices, *arguments, **keywords)

    monkeypatch.setattr(Matrices, "read", watched)
    with LLM(deepseek_v4, skip_tokenizer_init=True) as llm:
        ids, (rows, tokens, logprobs) = scored(llm, prompt(26), new_tokens=2)
        assert llm.args.backend == "autodeploy"
        assert {"mxfp4", "block_fp8"} <= set(llm._service.info.summary.split())
        attention = llm._service._engine._backend.model.module.model.layers[0].self_attn
        assert isinstance(attention.o_a_proj.weight, weights.Weight)
    assert read_whole == {"float32"}
    # MXFP4's kernel rounds the activations to 8 bits.
    assert np.median(np.abs(logprobs - transformers_logprobs(deepseek_v4, ids)[rows, tokens])) < 0.03


@pytest.mark.parametrize("toy", ["modelopt_mixed", "compressed_mixed", "awq"])
def test_files_of_the_quantizers(tmp_path, toy):
    """tests/quantized compares our reading of their weights with that of the tools, which round them."""
    reference = dequantized(tmp_path, toy)
    floats = {name: torch.tensor(values) for name, values in weights_of(FILES / toy).items()}
    save_file(floats, reference / "model.safetensors", {"format": "pt"})
    assert errors(FILES / toy, reference, dtype="float32")[0].max() < 1e-3
    assert np.median(errors(FILES / toy, reference)[0]) < 0.03


def test_gpt_oss_in_mxfp4(tmp_path):
    packed = save_mxfp4(tmp_path / "packed", tmp_path / "floats")
    found, summary = errors(packed, tmp_path / "floats")
    assert "mxfp4" in summary and np.median(found) < 0.03
    assert errors(packed, tmp_path / "floats", dtype="float32")[0].max() < 1e-3
