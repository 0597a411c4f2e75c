from typing import Any

from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.models.checks import ComputeCapability, require_gpu_sizes, require_neutral, require_rope
from tailrace.models.registry import routes
from tailrace.models.wrapper import text_config

_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "hidden_activation": ("gelu_pytorch_tanh",),
    "attn_logit_softcapping": (None,),
    "final_logit_softcapping": (None,),
    "use_bidirectional_attention": (None, False),
    "is_causal": (None, True),
}


def with_rope_of(config: ModelConfig, layer_type: str) -> ModelConfig:
    rope = config.value("rope_parameters", dict[str, dict[str, Any] | None] | None, None) or {}
    if layer_type == "sliding_attention":
        older = {"rope_theta": config.get("rope_local_base_freq", 1e4)}
    else:
        scaling = config.value("rope_scaling", dict[str, Any] | None, None) or {}
        older = {"rope_theta": config.get("rope_theta", 1e6), **scaling}
    changes = {"rope_parameters": older | (rope.get(layer_type) or {}), "rope_scaling": None}
    return ModelConfig({**config, **changes}, config.origin)


@routes("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")
def route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:
    text = text_config(model_config)
    require_neutral(text, _NEUTRAL_VALUES)
    for layer_type in "sliding_attention", "full_attention":
        require_rope(with_rope_of(text, layer_type))
    require_gpu_sizes(text, llm_args, compute_capability)
    from tailrace.models.gemma3.modeling import Gemma3

    return Gemma3
