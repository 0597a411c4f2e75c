"""Qwen3.5, and Qwen3.6 and Qwen3.8, whose checkpoints name the same architectures."""

from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.models.checks import ComputeCapability, require_neutral
from tailrace.models.qwen_wrapper import require_hybrid_decoder, text_config
from tailrace.models.registry import routes


@routes(
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5ForCausalLM",
    "Qwen3_5MoeForConditionalGeneration",
    "Qwen3_5MoeForCausalLM",
)
def route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:
    text = text_config(model_config)
    require_hybrid_decoder(text, llm_args, compute_capability)
    require_neutral(text, {"attn_output_gate": (True,), "output_gate_type": (None, "silu", "swish")})
    from tailrace.models.qwen3_5.modeling import Qwen3_5, Qwen3_5Moe

    return Qwen3_5Moe if "Moe" in model_config.architecture else Qwen3_5
