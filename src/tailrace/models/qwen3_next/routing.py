from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.layers.rope import without_rope_keys
from tailrace.models.checks import ComputeCapability, require_gpu_sizes, require_plain_decoder
from tailrace.models.registry import routes


@routes("Qwen3NextForCausalLM")
def route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:
    require_plain_decoder(without_rope_keys(model_config, "partial_rotary_factor"))
    require_gpu_sizes(model_config.with_defaults(head_dim=256), llm_args, compute_capability)
    from tailrace.models.qwen3_next.modeling import Qwen3Next

    return Qwen3Next
