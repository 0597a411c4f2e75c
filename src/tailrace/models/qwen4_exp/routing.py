from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.models.checks import (
    ComputeCapability,
    require_float_cache,
    require_gpu_sizes,
    require_neutral,
    require_plain_decoder,
)
from tailrace.models.qwen4_exp.config import text_config
from tailrace.models.registry import routes


@routes("Qwen4ExpForConditionalGeneration", "Qwen4ExpForCausalLM")
def route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:
    text = text_config(model_config)
    require_plain_decoder(text)
    neutral = {"attention_bias": (False,), "indexer_kv_heads": (1,), "mrope_interleaved": (True,)}
    require_neutral(text, {**neutral, "output_gate_type": (None, "silu", "sigmoid")})
    require_float_cache(model_config, llm_args)
    require_gpu_sizes(text, llm_args, compute_capability)
    from tailrace.models.qwen4_exp.modeling import Qwen4Exp

    return Qwen4Exp
