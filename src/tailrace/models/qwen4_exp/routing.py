"""Qwen4-Exp, and Qwen4 and Qwen4-MoE, which have its layers."""

from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.models.checks import ComputeCapability, require_float_cache, require_neutral
from tailrace.models.qwen_wrapper import require_hybrid_decoder, text_config
from tailrace.models.registry import routes

_FAMILIES = ("Qwen4Exp", "Qwen4", "Qwen4Moe")


@routes(*(f"{family}For{task}" for family in _FAMILIES for task in ("ConditionalGeneration", "CausalLM")))
def route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:
    text = text_config(model_config)
    require_hybrid_decoder(text, llm_args, compute_capability)
    require_neutral(text, {"indexer_kv_heads": (1,), "output_gate_type": (None, "silu", "sigmoid")})
    require_float_cache(model_config, llm_args)
    from tailrace.models.qwen4_exp.modeling import Qwen4, Qwen4Exp, Qwen4Moe

    family = model_config.architecture.partition("For")[0]
    return {"Qwen4Exp": Qwen4Exp, "Qwen4": Qwen4, "Qwen4Moe": Qwen4Moe}[family]
