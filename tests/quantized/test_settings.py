"""Where the settings are found, the forms that they take, and those that are refused."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from tailrace import CheckpointError
from tailrace.checkpoint import Checkpoint
from tests.quantized.toys import FILES, UP, edited, raw, settings_of, tensors_of, truth, weights_of
from tests.support.toy import edit_config

FP8 = {"num_bits": 8, "type": "float"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}


def compressed(format, weights, inputs=None, **settings):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"a": group}} | settings


def assert_same_weights(folder, toy):
    np.testing.assert_equal(weights_of(folder), weights_of(FILES / toy))


@pytest.mark.parametrize(
    ("toy", "name", "settings"),
    [
        ("awq", "quant_config.json", {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}),
        ("gptq4", "quantize_config.json", {"bits": 4, "group_size": 64, "desc_act": False}),
        ("modelopt", "hf_quant_config.json", None),  # ModelOpt still writes it.
        ("modelopt_mixed", "hf_quant_config.json", None),
    ],
)
def test_settings_may_be_in_a_file_of_their_own(tmp_path, toy, name, settings):
    folder = edit_config(edited(tmp_path, toy), drop=["quantization_config"])
    if settings:
        (folder / name).write_text(json.dumps(settings))
    assert_same_weights(folder, toy)


def test_compression_config_is_the_older_key(tmp_path):
    toy = "compressed_fp8"
    settings = settings_of(toy) | {"sparsity_config": {"format": "dense", "global_sparsity": 0.1}}
    folder = edit_config(edited(tmp_path, toy), drop=["quantization_config"], compression_config=settings)
    assert_same_weights(folder, toy)


@pytest.mark.parametrize(("toy", "one"), [("gptq4_zeros", 0x11111111), ("gptq8_zeros", 0x01010101)])
@pytest.mark.parametrize("key", ["checkpoint_format", "format"])
def test_gptq_v2_stores_zero_points_as_they_are(tmp_path, toy, one, key):
    zeros = {name: tensor + one for name, tensor in raw(toy).items() if name.endswith("qzeros")}
    assert_same_weights(
        edited(tmp_path, toy, {"checkpoint_format": None, "format": None, key: "gptq_v2"}, zeros), toy
    )


def test_a_zero_point_of_0_borrows_from_its_neighbour_in_gptq_v1(tmp_path):
    def read(format, word):
        zeros = {f"{UP}.qzeros": torch.full((1, 12), word, dtype=torch.int32)}
        settings = {"checkpoint_format": format, "format": format}
        return weights_of(edited(tmp_path / format, "gptq4_zeros", settings, zeros))[f"{UP}.weight"]

    np.testing.assert_equal(read("gptq", 0x70F00850 - 0x11111111), read("gptq_v2", 0x70F00850))


def test_gptq_without_act_order_needs_no_g_idx(tmp_path):
    gone = dict.fromkeys(name for name in raw("gptq4") if name.endswith("g_idx"))
    assert_same_weights(edited(tmp_path, "gptq4", tensors=gone), "gptq4")


def test_gptq_modules_may_have_settings_of_their_own(tmp_path):
    other = {name: tensor for name, tensor in raw("gptq8_zeros").items() if name.startswith(UP)}
    dynamic = {"-:.*lm_head": {}, r"+:.*\.up_proj": {"bits": 8, "group_size": 32, "sym": False}}
    weights = weights_of(edited(tmp_path, "gptq4", {"dynamic": dynamic}, other))
    up = weights_of(FILES / "gptq8_zeros")[f"{UP}.weight"]
    np.testing.assert_equal(weights, weights_of(FILES / "gptq4") | {f"{UP}.weight": up})


def test_a_target_by_name_wins_over_a_pattern_and_that_over_a_class(tmp_path):
    toy = "compressed_integers"
    groups = settings_of(toy)["config_groups"]
    for group in groups.values():
        if UP in group["targets"]:
            group["targets"] = ["re:.*mlp"]  # down_proj is named in another group.
    assert_same_weights(edited(tmp_path, toy, {"config_groups": groups}), toy)


def test_compressed_tensors_may_give_each_input_its_group(tmp_path):
    toy, module = "compressed_integers", "model.layers.0.self_attn.q_proj"
    groups = torch.arange(64, dtype=torch.int32) % 2
    scales = raw(toy)[f"{module}.weight_scale"].float()
    steps = (torch.from_numpy(truth(toy)[f"{module}.weight"]) / scales.repeat_interleave(32, 1)).round()
    tensor = tensors_of(edited(tmp_path, toy, tensors={f"{module}.weight_g_idx": groups}))[f"{module}.weight"]
    np.testing.assert_equal(tensor.read(), (steps * scales[:, groups]).half().float().numpy())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "'bitsandbytes'.*Supported: awq, gptq"),
        ({"load_in_8bit": True}, "'bitsandbytes'"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "'weight_block_size' cannot be"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt to 'e5m2'"),
        ({"quant_method": "fp8", "scale_fmt": "ue5m3"}, "scale_fmt to 'ue5m3'"),
        ({"quant_method": "fp8", "expert_dtype": "fp6"}, "expert_dtype to 'fp6'"),
        ({"quant_method": "mxfp4"}, "'mxfp4'"),
        ({"group_size": 64, "bits": 4}, "names no quant_method"),
        ({"quant_method": ["awq"]}, "'quant_method' cannot be"),
        ("awq", "'quantization_config' cannot be"),
        ({"quant_method": "awq", "version": "GEMV"}, "version to 'gemv'"),
        ({"quant_method": "awq", "version": "marlin"}, "'marlin'"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "'llm-awq'"),
        ({"quant_method": "awq", "bits": 3}, "bits to 3"),
        ({"quant_method": "awq", "group_size": 0}, "'group_size' cannot be 0"),
        ({"quant_method": "gptq"}, "lacks the key 'bits'"),
        ({"quant_method": "gptq", "bits": 2}, "bits to 2.*Supported: 4, 8"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {".*": {"bits": 3}}}, "dynamic.*bits to 3"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"(": {}}}, "regular expression"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "is_marlin_format": True}, "is_marlin_format"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "gptq", "format": "gptq_v2"}, "disagree"),
        ({"quant_method": "gptq", "bits": 4, "pack_dtype": "int16"}, "pack_dtype"),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "rotation"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "'NVFP4_AWQ'"),
        ({"quantization": {"quant_algo": "NVFP4", "group_size": 32}}, "group_size to 32"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W8A16"}}}, "'W8A16'"),
        (compressed("nvfp4-pack-quantized", FP8), "num_bits to 8"),
        (compressed("int-quantized", {"num_bits": 8}), "'int-quantized'"),
        (compressed("marlin-24", INT4), "'marlin-24'"),
        (compressed("naive-quantized", {"num_bits": 8, "type": "int"}), "type to 'int'"),
        (compressed("float-quantized", FP8 | {"strategy": "block"}), "lacks the key 'block_structure'"),
        (compressed("pack-quantized", INT4 | {"block_structure": [128, 128]}), "block_structure"),
        (compressed("float-quantized", FP8 | {"symmetric": False}), "symmetric to False"),
        (compressed("float-quantized", FP8, {"num_bits": 8}), "input_activations.*type to 'int'"),
        (compressed("pack-quantized", INT4, FP8), "input_activations"),
        (compressed("pack-quantized", INT4 | {"num_bits": 3}), "num_bits to 3"),
        (compressed("pack-quantized", INT4, transform_config={"config_groups": {}}), "transform_config"),
        (compressed("float-quantized", FP8, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
    ],
)
def test_what_is_not_implemented_is_named_before_the_weights_are_looked_for(tmp_path, settings, message):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open(str(tmp_path))


def test_other_models_do_not_import_any_of_this(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    script = (
        "import sys, tailrace.backends.cpu.backend, tailrace.checkpoint as c; "
        "c.Checkpoint.open(sys.argv[1]); print(*[name for name in sys.modules if '.quantized' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split() == []
