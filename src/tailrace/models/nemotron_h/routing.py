from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.models.checks import (
    NEUTRAL_VALUES,
    ComputeCapability,
    require_gpu_sizes,
    require_neutral,
)
from tailrace.models.registry import routes

_NEUTRAL: dict[str, tuple[object, ...]] = {
    **NEUTRAL_VALUES,
    "mamba_hidden_act": ("silu", "swish"),
    "mlp_hidden_act": ("relu2",),
    # transformers ignores these two, and the code that is published with the models does not.
    "attention_bias": (False,),
    "sliding_window": (None,),
}


@routes("NemotronHForCausalLM")
def route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:
    require_neutral(model_config, _NEUTRAL)
    require_gpu_sizes(model_config.with_defaults(head_dim=128), llm_args, compute_capability)
    from tailrace.models.nemotron_h.modeling import NemotronH

    return NemotronH
