from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.layers.rope import without_rope_keys
from tailrace.models.checks import (
    SIGMOID_ROUTING,
    ComputeCapability,
    require_gpu_sizes,
    require_neutral,
    require_plain_decoder,
)
from tailrace.models.registry import routes


@routes("Glm4MoeForCausalLM")
def route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:
    require_plain_decoder(without_rope_keys(model_config, "partial_rotary_factor"))
    require_neutral(model_config, SIGMOID_ROUTING)
    require_gpu_sizes(model_config.with_defaults(num_key_value_heads=8), llm_args, compute_capability)
    from tailrace.models.glm4_moe.modeling import Glm4Moe

    return Glm4Moe
