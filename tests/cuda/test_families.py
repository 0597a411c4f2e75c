"""The families with experts, windows, cached rows or states, through the whole engine."""

import pytest

from tailrace import DeviceError, SamplingParams
from tailrace.backends.devices import choose_backend
from tailrace.checkpoint import Checkpoint, ModelConfig
from tailrace.config import LlmArgs
from tailrace.engine.scheduler import Scheduler
from tailrace.models import NoTarget, resolve_target
from tailrace.ops.cuda import StepMetadata
from tests.cuda.harness import DEVICE, HALF
from tests.cuda.test_engine import HALF_ERROR, bits, engine, errors, prompt, recording
from tests.support.toy import QUERY_SCALING, save_toy

# The interpreter takes milliseconds for each program, so there are few heads, and windows end early.
SMALL = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 70,
}
LATENT = {
    "num_key_value_heads": 2,
    "moe_intermediate_size": 16,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
}
SIZES = {
    "mixtral": {"num_hidden_layers": 1, "sliding_window": 3},
    "qwen3_moe": {"num_hidden_layers": 1},
    "gpt_oss": {"sliding_window": 3},
    "gemma3": {"sliding_window": 3},
    "gemma4": {"sliding_window": 3, "global_head_dim": 512, "moe_intermediate_size": 16},
    "phi3": {"num_hidden_layers": 1, "partial_rotary_factor": 0.5},
    "smollm3": {},
    "ministral3": {"rope_parameters": QUERY_SCALING | {"original_max_position_embeddings": 2}},
    "deepseek_v3": LATENT,
    "glm_moe_dsa": LATENT | {"index_topk": 3},
    "deepseek_v32": LATENT | {"index_topk": 3},
    "glm4_moe": LATENT,
    "minimax_m2": {"num_hidden_layers": 1},
    "nemotron_h": LATENT | {"mamba_num_heads": 2, "mamba_head_dim": 6},
    "qwen4_exp": {
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_value_head_dim": 6,
        "indexer_budget": 2,
        "indexer_compress_ratio": 2,
        "indexer_n_heads": 22,
        "heads_per_ngram": 1,
        "hc_count": 2,
        "moe_intermediate_size": 16,
    },
}


def small(folder, family, **config):
    return save_toy(folder, family, **SMALL | SIZES[family] | config)


@pytest.mark.parametrize(
    "family",
    [each if each in ("gpt_oss", "phi3") else pytest.param(each, marks=pytest.mark.slow) for each in SIZES],
)
def test_float32_matches_transformers(tmp_path, family):
    assert errors(small(tmp_path, family), length=6, max_num_tokens=4).max() < 1e-4


@pytest.mark.slow
def test_mxfp4_experts_stay_packed_and_match_transformers(tmp_path):
    from tests.models.test_families import save_mxfp4

    packed = save_mxfp4(tmp_path / "packed", tmp_path / "floats")
    with engine(packed) as llm:
        assert "mxfp4" in llm._service.info.summary
    assert errors(packed, tmp_path / "floats", length=3).mean() < 2 * HALF_ERROR


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_oss", "qwen4_exp"])
def test_graphs_padding_chunks_and_reuse_keep_the_order_of_sums(tmp_path, family):
    """Both pools: a window that passes a block, and states with a snapshot."""
    folder, prompts = small(tmp_path, family, dtype=HALF), [prompt(34), prompt(1)]
    params = SamplingParams(max_tokens=3, logprobs=1, ignore_eos=True)
    with engine(folder, cuda_graph_config=None, disable_overlap_scheduler=True) as llm:
        assert len(llm._service.info.cache_groups) == 2
        alone = bits([llm.generate(each, params) for each in prompts])
    with engine(folder, max_num_tokens=29, cuda_graph_config={"batch_sizes": [2]}) as llm:
        with recording(StepMetadata, "write") as writes:
            assert bits(llm.generate(prompts[::-1], params)) == alone[::-1]
        again = llm.generate(prompts[0], params)
        assert (bits([again]), again.cached_tokens) == (alone[:1], 32)
    assert (1, 2) in {(len(arguments[1]), shape.tokens) for arguments, shape in writes}, "a row was padded"


@pytest.mark.slow
@pytest.mark.skipif(not DEVICE.has_fp8, reason="needs Hopper")
def test_sinks_and_both_pools_in_fp8_stay_near_transformers(tmp_path):
    assert errors(small(tmp_path, "gpt_oss", dtype=HALF), length=6, kv={"dtype": "fp8"}).mean() < 0.1


@pytest.mark.slow
def test_windows_keep_the_order_of_sums_after_preemption(tmp_path):
    folder, prompts = small(tmp_path, "gpt_oss", dtype=HALF), [prompt(31), prompt(30)]
    params = SamplingParams(max_tokens=4, logprobs=1, ignore_eos=True)
    with engine(folder, kv={"max_tokens": 96}) as llm, recording(Scheduler, "_preempt") as preempted:
        together = bits(llm.generate(prompts, params))
        assert preempted
        assert together == bits([llm.generate(each, params) for each in prompts])


@pytest.mark.parametrize(
    ("architecture", "config", "options", "reason"),
    [
        ("Mixtral", {"hidden_size": 1024, "num_attention_heads": 2}, {}, "head_dim is 512"),
        ("Gemma3", {"head_dim": 256, "num_attention_heads": 2}, {"dtype": "float32"}, "128 in float32"),
        ("GptOss", {"num_attention_heads": 65, "num_key_value_heads": 1}, {}, "is 65"),
        ("Qwen3Moe", {"num_experts": 1025}, {}, "num_experts is 1025"),
        ("DeepseekV3", {"kv_lora_rank": 512, "dtype": "float32"}, {}, "256 in float32"),
        ("DeepseekV3", {}, {"dtype": "float32"}, "256 in float32"),
        ("GlmMoeDsa", {"index_n_heads": 65}, {}, "index_n_heads is 65"),
        ("Qwen4Exp", {"text_config": {"indexer_head_dim": 512}}, {}, "indexer_head_dim is 512"),
    ],
    ids=str,
)
def test_a_route_declines_only_the_gpu_for_a_size_beyond_its_kernels(architecture, config, options, reason):
    config, args = (
        ModelConfig({"architectures": [f"{architecture}ForCausalLM"], **config}),
        LlmArgs(model="toy", **options),
    )
    assert resolve_target(config, args)
    with pytest.raises(NoTarget, match=reason):
        resolve_target(config, args, (9, 0))


@pytest.mark.parametrize("architecture", ["DeepseekV3", "GlmMoeDsa", "Qwen4Exp"])
def test_cached_rows_have_no_fp8(architecture):
    args = LlmArgs.parse({"model": "toy", "kv_cache_config": {"dtype": "fp8"}})
    with pytest.raises(NoTarget, match="no fp8 KV cache"):
        resolve_target(ModelConfig({"architectures": [f"{architecture}ForCausalLM"]}), args, (9, 0))


def test_a_gpu_gets_the_fallback_where_a_target_has_no_kernels(tmp_path):
    checkpoint = Checkpoint.open(str(small(tmp_path, "mixtral", head_dim=512)))
    args, reason = choose_backend(checkpoint, LlmArgs(model="toy", device="cuda"))
    assert args.backend == "autodeploy" and "the GPU's kernels take" in reason
    with pytest.raises(DeviceError, match="the GPU's kernels take"):
        choose_backend(checkpoint, LlmArgs(model="toy", device="cuda", modeling_v2="require"))
