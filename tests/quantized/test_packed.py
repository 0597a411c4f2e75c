"""FP8 and FP4 stay in their formats: in stacks of experts, transposed, and cut for a rank."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tailrace import LLM, CheckpointError
from tailrace.backends.dry_run import dry_run
from tailrace.checkpoint import Checkpoint
from tailrace.checkpoint.pieces import cut_columns
from tailrace.checkpoint.scaled import ScaledRef
from tailrace.config import LlmArgs
from tests.quantized.test_block_fp8 import PROJECTIONS, PROMPT, quantize, read_back, save
from tests.quantized.toys import FILES, UP, edited, raw, settings_of, tensors_of, truth
from tests.support.toy import save_toy
from tests.support.truth import scored, transformers_logprobs

BLOCK = 128, 128


def read(folder, tensors, settings):
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return tensors_of(folder)


@pytest.mark.parametrize(
    ("leaf", "settings"),
    [
        ("weight_scale_inv", {"quant_method": "fp8", "fmt": "float8_e4m3fn"}),
        ("scale", {"quant_method": "fp8"}),
        ("weight_scale", {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}),
    ],
)
def test_block_fp8_is_cut_and_transposed_at_its_blocks(tmp_path, leaf, settings):
    codes, scales, values = quantize(torch.randn(300, 400), BLOCK)
    scales = scales[:, None, :, None] if leaf == "weight_scale" else scales
    (tensor,) = read(tmp_path, {f"{UP}.weight": codes, f"{UP}.{leaf}": scales}, settings).values()
    assert tensor.nbytes == 300 * (400 + 4 * 4)
    for part, expected in (
        (cut_columns(tensor.rows(70, 290), range(128, 400)), values[70:290, 128:]),
        (tensor.rows(128, 300).transposed().rows(100, 390), values[128:].T[100:390]),
    ):
        assert isinstance(part, ScaledRef) and part.stored().size == part.nbytes
        np.testing.assert_equal(part.read(), expected.numpy())
    assert tensor.rows(64, 192).transposed() is None
    np.testing.assert_equal(cut_columns(tensor, range(200, 400)).read(), values[:, 200:].numpy())


def test_nvfp4_is_cut_at_its_blocks():
    part = cut_columns(tensors_of(FILES / "modelopt_mixed")[f"{UP}.weight"].rows(5, 50), range(16, 48))
    assert isinstance(part, ScaledRef) and part.stored().size == part.nbytes == 45 * (16 + 2 + 4)
    np.testing.assert_allclose(part.read(), truth("modelopt_mixed")[f"{UP}.weight"][5:50, 16:48], 1e-6)


def test_experts_in_fp4_beside_fp8_read_as_in_transformers(tmp_path):
    codes = torch.randint(-128, 128, (24, 32), dtype=torch.int8)
    scales = torch.randint(120, 130, (24, 2), dtype=torch.uint8).view(torch.float8_e8m0fnu)
    settings = {"quant_method": "fp8", "expert_dtype": "fp4", "scale_fmt": "ue8m0"}
    (tensor,) = read(
        tmp_path, {"experts.0.w1.weight": codes, "experts.0.w1.scale": scales}, settings
    ).values()
    assert tensor.dtype == "mxfp4"
    np.testing.assert_equal(tensor.rows(3, 20).read(), read_back(codes, scales)[3:20].numpy())


def test_a_stack_of_nvfp4_experts_has_a_scale_for_each(tmp_path):
    stored, modules = raw("modelopt_mixed"), [UP, UP.replace("up_", "gate_")]
    leaves = {"": "weight", "_weight_scale": "weight_scale", "_weight_scale_2": "weight_scale_2"}
    tensors = {
        f"experts.up_proj{suffix}": torch.stack([stored[f"{module}.{leaf}"] for module in modules])
        for suffix, leaf in leaves.items()
    }
    tensors["experts.up_proj_weight_scale_2"] *= torch.tensor([1, 4])
    tensors["experts.up_proj_input_scale"] = torch.ones(())
    (stack,) = read(tmp_path, tensors, settings_of("modelopt_mixed")).values()
    assert stack.shape == (2, 96, 64)
    for expert, module, factor in zip(stack.matrices(), modules, (1, 4), strict=True):
        assert expert.dtype == "nvfp4"
        np.testing.assert_allclose(expert.read(), truth("modelopt_mixed")[f"{module}.weight"] * factor, 1e-6)


def test_stacked_fp8_experts_answer_as_their_values_do(tmp_path):
    packed, floats = (save_toy(tmp_path / name, "qwen3_moe") for name in ("packed", "floats"))
    tensors = load_file(packed / "model.safetensors")
    values = dict(tensors)
    for experts in {name.partition(".experts.")[0] + ".experts" for name in tensors if ".experts." in name}:
        count = sum(name.startswith(experts) for name in tensors) // 3
        for stack, modules in {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.items():
            names = [[f"{experts}.{expert}.{each}.weight" for each in modules] for expert in range(count)]
            parts = [quantize(torch.cat([tensors.pop(name) for name in own]), (16, 128)) for own in names]
            codes, scales, _ = map(torch.stack, zip(*parts, strict=True))
            tensors |= {f"{experts}.{stack}": codes, f"{experts}.{stack}_scale_inv": scales}
            for own, (*_, read_values) in zip(names, parts, strict=True):
                values |= zip(own, map(torch.clone, read_values.chunk(len(own))), strict=True)
    save_file(values, floats / "model.safetensors", {"format": "pt"})
    answers = []
    for folder in save(packed, tensors, weight_block_size=(16, 128)), floats:
        with LLM(folder, skip_tokenizer_init=True, dtype="float32") as llm:
            answers.append(scored(llm, PROMPT))
    np.testing.assert_equal(*answers)


def save_mla(folder, key_width):
    """DeepSeek-V3 in blocks of 128, and a float32 checkpoint of the same values."""
    sizes = {"qk_nope_head_dim": key_width, "v_head_dim": 128, "kv_lora_rank": 160, "intermediate_size": 384}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    packed, floats = (
        save_toy(folder / name, "deepseek_v3", **sizes, **heads) for name in ("packed", "floats")
    )
    tensors, values = (load_file(packed / "model.safetensors") for _ in range(2))
    for name in [name for name in tensors if name.endswith(PROJECTIONS)]:
        tensors[name], tensors[f"{name}_scale_inv"], values[name] = quantize(tensors[name], BLOCK)
    save_file(values, floats / "model.safetensors", {"format": "pt"})
    return save(packed, tensors, weight_block_size=BLOCK), floats


@pytest.mark.parametrize(("key_width", "is_all_packed"), [(128, True), (192, False)])
def test_mla_stays_packed_where_its_heads_line_up_with_the_blocks(tmp_path, key_width, is_all_packed):
    packed, floats = save_mla(tmp_path, key_width)
    with LLM(packed, skip_tokenizer_init=True, device="cpu") as llm:
        formats = llm._service.info.summary.partition("KV pool")[0]
        ids, (rows, tokens, ours) = scored(llm, PROMPT)
    assert "block_fp8" in formats and ("float16" not in formats) == is_all_packed
    truth = transformers_logprobs(floats, ids)[rows, tokens]
    in_bfloat16 = transformers_logprobs(floats, ids, "bfloat16")[rows, tokens]
    assert np.abs(ours - truth).mean() < np.abs(in_bfloat16 - truth).mean()
    checkpoint, args = Checkpoint.open(str(packed)), LlmArgs.parse({"model": str(packed), "device": "cpu"})
    assert (
        dry_run(checkpoint, args, is_config_only=True).weight_bytes == dry_run(checkpoint, args).weight_bytes
    )


@pytest.mark.slow
def test_ranks_cut_nvfp4_and_block_fp8_between_their_blocks(tmp_path):
    for folder in FILES / "modelopt_mixed", save_mla(tmp_path, 128)[0]:
        answers = []
        for ranks in 1, 2:
            with LLM(folder, skip_tokenizer_init=True, device="cpu", tensor_parallel_size=ranks) as llm:
                assert any(each in llm._service.info.summary for each in ("nvfp4", "block_fp8"))
                answers.append(
                    scored(llm, [each % 72 for each in PROMPT], new_tokens=1, alternatives=0)[1][2]
                )
        assert np.abs(answers[0] - answers[1]).mean() < 0.01


@pytest.mark.parametrize(
    ("toy", "leaf", "value", "message"),
    [
        ("modelopt_mixed", "weight_scale_2", None, "lacks the tensor .*weight_scale_2"),
        ("modelopt_mixed", "weight_scale_2", torch.tensor(torch.inf), "not finite"),
        ("modelopt_mixed", "weight_scale", torch.ones(96, 2).to(torch.float8_e4m3fn), r"calls for \[96, 4\]"),
        (
            "modelopt_mixed",
            "weight_scale",
            torch.full((96, 4), torch.nan).to(torch.float8_e4m3fn),
            "not finite",
        ),
        ("modelopt_mixed", "weight", torch.ones(96, 30).byte(), "not whole blocks of 16"),
        ("compressed_mixed", "weight_global_scale", torch.zeros(1), "divides the weights, but it is 0"),
    ],
)
def test_damaged_nvfp4_is_named(tmp_path, toy, leaf, value, message):
    with pytest.raises(CheckpointError, match=message):
        tensors_of(edited(tmp_path, toy, tensors={f"{UP}.{leaf}": value}))[f"{UP}.weight"].read()
