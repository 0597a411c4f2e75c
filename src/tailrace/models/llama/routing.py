from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.models.checks import ComputeCapability, NoTarget, require_plain_decoder
from tailrace.models.registry import routes


@routes("LlamaForCausalLM")
def route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:
    require_plain_decoder(model_config)
    # transformers applies it while generating but not while scoring, so there is no one right answer.
    window = model_config.value("sliding_window", int | None, None)
    if window is not None and window < model_config.value("max_position_embeddings", int, 2048):
        raise NoTarget("config.json sets sliding_window, which Llama does not have. Mistral does.")
    from tailrace.models.llama.modeling import Llama

    return Llama
