"""Mistral and Ministral 3, alone or in Mistral 3's multimodal wrapper. Devstral is one of these."""

from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.models.checks import ComputeCapability, require_neutral, require_plain_decoder
from tailrace.models.registry import routes
from tailrace.models.wrapper import text_config


def without_query_scaling(text: ModelConfig) -> ModelConfig:
    """Ministral 3 keeps it among RoPE's settings, beside a copy of `max_position_embeddings`."""
    from tailrace.layers.rope import without_rope_keys

    plain = without_rope_keys(text, "llama_4_scaling_beta", "max_position_embeddings")
    return plain.overridden(max_position_embeddings=text.get("max_position_embeddings", 262144))


@routes("MistralForCausalLM", "Ministral3ForCausalLM", "Mistral3ForConditionalGeneration")
def route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:
    text = text_config(model_config)
    if "text_config" in model_config:
        require_neutral(text, {"model_type": ("mistral", "ministral3"), "layer_types": (None,)})
    is_ministral3 = text.get("model_type") == "ministral3" or text.architecture == "Ministral3ForCausalLM"
    require_plain_decoder(without_query_scaling(text) if is_ministral3 else text)
    from tailrace.models.mistral.modeling import Ministral3, Mistral

    return Ministral3 if is_ministral3 else Mistral
