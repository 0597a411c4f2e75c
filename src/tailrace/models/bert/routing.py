from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.errors import CheckpointError, DeviceError
from tailrace.models.checks import ComputeCapability, NoTarget, require_neutral
from tailrace.models.registry import routes

_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "hidden_act": ("gelu",),
    "position_embedding_type": (None, "absolute"),
    "is_decoder": (False,),
    "add_cross_attention": (False,),
}


@routes("BertModel", "BertForSequenceClassification")
def route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:
    try:
        require_neutral(model_config, _NEUTRAL_VALUES)
    except NoTarget as error:  # Autodeploy only generates, so there is nothing to fall back to.
        raise CheckpointError(str(error)) from None
    if compute_capability is not None:
        raise DeviceError("BERT models run only on the CPU.")
    from tailrace.models.bert.modeling import Bert, BertReranker

    if model_config.architecture == "BertModel":
        return Bert
    names = model_config.value("id2label", dict[str, object] | None, None)
    labels = len(names) if names else model_config.value("num_labels", int, 2)
    if labels != 1:
        raise CheckpointError(
            f"This is a classifier with {labels} labels. Only a reranker, which has one, is served."
        )
    return BertReranker
