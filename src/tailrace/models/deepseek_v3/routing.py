from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.models.checks import ComputeCapability, NoTarget, require_gpu_sizes, require_latent_decoder
from tailrace.models.registry import routes


@routes("DeepseekV3ForCausalLM")
def route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:
    require_latent_decoder(model_config, llm_args)
    if model_config.get("attention_bias") and model_config.get("q_lora_rank", True) is None:
        raise NoTarget("config.json sets attention_bias with no q_lora_rank, which is not implemented.")
    require_gpu_sizes(model_config, llm_args, compute_capability, latent_rank=512)
    from tailrace.models.deepseek_v3.modeling import DeepseekV3

    return DeepseekV3
