from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.models.checks import (
    ComputeCapability,
    require_gpu_sizes,
    require_latent_decoder,
    require_neutral,
)
from tailrace.models.registry import routes
from tailrace.models.wrapper import text_config


# The first name is the published one, and the second is what transformers saves.
@routes("KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration")
def route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:
    text = text_config(model_config)
    require_neutral(text, {"model_type": ("kimi_k2", "deepseek_v3"), "attention_bias": (False,)})
    require_latent_decoder(text, llm_args)
    require_gpu_sizes(text, llm_args, compute_capability, latent_rank=512)
    from tailrace.models.kimi_k25.modeling import KimiK25

    return KimiK25
