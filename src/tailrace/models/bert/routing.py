from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.models.checks import ComputeCapability, require_neutral
from tailrace.models.encoder_checks import is_reranker, without_fallback
from tailrace.models.registry import routes

_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "hidden_act": ("gelu",),
    "position_embedding_type": (None, "absolute"),
    "is_decoder": (False,),
    "add_cross_attention": (False,),
}
_FAMILIES = ("Bert", "Roberta", "XLMRoberta", "Camembert")
_HEADS = ("Model", "ForMaskedLM", "ForSequenceClassification")


@routes(*(family + head for family in _FAMILIES for head in _HEADS))
def route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:
    with without_fallback(compute_capability):
        require_neutral(model_config, _NEUTRAL_VALUES)
    from tailrace.models.bert.modeling import Bert, BertReranker

    return BertReranker if is_reranker(model_config) else Bert
