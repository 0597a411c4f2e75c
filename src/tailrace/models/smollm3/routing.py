from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.models.checks import ComputeCapability, require_plain_decoder
from tailrace.models.registry import routes


@routes("SmolLM3ForCausalLM")
def route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:
    require_plain_decoder(model_config)
    from tailrace.models.smollm3.modeling import SmolLM3

    return SmolLM3
