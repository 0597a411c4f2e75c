from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.models.checks import ComputeCapability, require_neutral, require_plain_decoder
from tailrace.models.encoder_checks import is_reranker, without_fallback
from tailrace.models.registry import routes


@routes("Qwen3ForCausalLM")
def route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:
    require_plain_decoder(model_config)
    from tailrace.models.qwen3.modeling import Qwen3

    return Qwen3


@routes("Qwen3Model", "Qwen3ForSequenceClassification")
def pooled_route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:
    with without_fallback(compute_capability):
        require_plain_decoder(model_config)
        off = (None, False)
        require_neutral(model_config, {"use_sliding_window": off, "use_bidirectional_attention": off})
    from tailrace.models.qwen3.modeling import Qwen3Embedder, Qwen3Reranker

    return Qwen3Reranker if is_reranker(model_config) else Qwen3Embedder
