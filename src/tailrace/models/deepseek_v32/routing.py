from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.models.checks import (
    ComputeCapability,
    require_gpu_sizes,
    require_latent_decoder,
    require_neutral,
)
from tailrace.models.registry import routes


@routes("DeepseekV32ForCausalLM")
def route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:
    require_latent_decoder(model_config, llm_args)
    require_neutral(model_config, {"rope_interleave": (True,), "indexer_rope_interleave": (False,)})
    require_gpu_sizes(model_config, llm_args, compute_capability, latent_rank=512)
    from tailrace.models.deepseek_v32.modeling import DeepseekV32

    return DeepseekV32
