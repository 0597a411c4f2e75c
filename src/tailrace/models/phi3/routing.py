from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.models.checks import ComputeCapability, require_gpu_sizes, require_plain_decoder
from tailrace.models.registry import routes


@routes("Phi3ForCausalLM")
def route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:
    from tailrace.models.phi3.config import short_context, with_plain_rope

    require_plain_decoder(with_plain_rope(model_config, is_long=False))
    require_gpu_sizes(model_config, llm_args, compute_capability)
    from tailrace.models.phi3.modeling import LongPhi3, Phi3

    short = short_context(model_config)
    return LongPhi3 if short is not None and (llm_args.max_seq_len or 0) > short else Phi3
