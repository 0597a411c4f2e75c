from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.layers.rope import without_rope_keys
from tailrace.models.checks import (
    ComputeCapability,
    require_gpu_sizes,
    require_neutral,
    require_plain_decoder,
)
from tailrace.models.registry import routes

# The published configs have these keys. transformers reads none of them, but other servers do.
_AS_PUBLISHED: dict[str, tuple[object, ...]] = {
    "use_qk_norm": (True,),
    "qk_norm_type": ("per_layer",),
    "use_routing_bias": (True,),
    "scoring_func": ("sigmoid",),
    "shared_intermediate_size": (0, None),
    "sliding_window": (None,),
}


@routes("MiniMaxM2ForCausalLM")
def route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:
    require_plain_decoder(without_rope_keys(model_config, "partial_rotary_factor"))
    require_neutral(model_config, _AS_PUBLISHED)
    sizes = model_config.with_defaults(head_dim=128, num_key_value_heads=8)
    require_gpu_sizes(sizes, llm_args, compute_capability)
    from tailrace.models.minimax_m2.modeling import MiniMaxM2

    return MiniMaxM2
