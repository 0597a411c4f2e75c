from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.models.checks import ComputeCapability, require_plain_decoder
from tailrace.models.registry import routes


@routes("Qwen2ForCausalLM")
def route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:
    require_plain_decoder(model_config)
    from tailrace.models.qwen2.modeling import Qwen2

    return Qwen2
