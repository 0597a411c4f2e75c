from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.models.checks import ComputeCapability, require_gpu_sizes, require_plain_decoder
from tailrace.models.qwen_wrapper import text_config
from tailrace.models.registry import routes


@routes("Qwen3VLForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration")
def route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:
    text = text_config(model_config)
    require_plain_decoder(text)
    require_gpu_sizes(text, llm_args, compute_capability)
    from tailrace.models.qwen3_vl.modeling import Qwen3VL, Qwen3VLMoe

    return Qwen3VLMoe if "Moe" in model_config.architecture else Qwen3VL
