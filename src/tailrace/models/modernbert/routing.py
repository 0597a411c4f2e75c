from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.models.checks import ComputeCapability, require_neutral
from tailrace.models.encoder_checks import is_reranker, without_fallback
from tailrace.models.registry import routes


@routes("ModernBertModel", "ModernBertForMaskedLM", "ModernBertForSequenceClassification")
def route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:
    with without_fallback(compute_capability):
        require_neutral(model_config, {"hidden_activation": ("gelu", "silu"), "is_causal": (None, False)})
        if reranks := is_reranker(model_config):
            require_neutral(model_config, {"classifier_activation": ("gelu",)})
    from tailrace.models.modernbert.modeling import ModernBert, ModernBertReranker

    return ModernBertReranker if reranks else ModernBert
