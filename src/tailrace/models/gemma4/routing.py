from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.models.checks import (
    ComputeCapability,
    NoTarget,
    require_gpu_sizes,
    require_neutral,
    require_rope,
)
from tailrace.models.registry import routes

_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "hidden_activation": ("gelu_pytorch_tanh",),
    "use_bidirectional_attention": (None, "vision"),
    "is_causal": (None, True),
}


@routes(
    "Gemma4ForCausalLM",
    "Gemma4ForConditionalGeneration",
    "Gemma4UnifiedForCausalLM",
    "Gemma4UnifiedForConditionalGeneration",
)
def route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:
    from tailrace.models.gemma4.config import layer_configs, text_config

    text = text_config(model_config)
    require_neutral(text, _NEUTRAL_VALUES)
    for config in layer_configs(text).values():
        require_rope(config)
        require_gpu_sizes(config, llm_args, compute_capability, has_wide_heads=True)
    if llm_args.pipeline_parallel_size > 1 and text["num_kv_shared_layers"]:
        raise NoTarget(
            "This model's last layers read the KV cache of earlier ones, so it cannot take "
            f"pipeline_parallel_size {llm_args.pipeline_parallel_size}."
        )
    if llm_args.parallel_sizes["moe_expert"] > 1 and not text.get("enable_moe_block"):
        raise NoTarget("This model has no experts, so it cannot take moe_expert_parallel_size.")
    from tailrace.models.gemma4.modeling import Gemma4

    return Gemma4
