from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.models.checks import ComputeCapability, require_gpu_sizes, require_plain_decoder
from tailrace.models.registry import routes


@routes("Qwen3MoeForCausalLM")
def route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:
    require_plain_decoder(model_config)
    require_gpu_sizes(model_config, llm_args, compute_capability)
    from tailrace.models.qwen3_moe.modeling import Qwen3Moe

    return Qwen3Moe
