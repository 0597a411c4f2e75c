from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.models.checks import ComputeCapability, require_gpu_sizes, require_plain_decoder
from tailrace.models.registry import routes


@routes("MixtralForCausalLM")
def route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:
    require_plain_decoder(model_config)
    require_gpu_sizes(model_config, llm_args, compute_capability)
    from tailrace.models.mixtral.modeling import Mixtral

    return Mixtral
