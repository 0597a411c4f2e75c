import math
from typing import Annotated, Any

import msgspec

from tailrace.checkpoint import ModelConfig, Settings
from tailrace.config import LlmArgs
from tailrace.layers.decoder_spec import Size
from tailrace.layers.rope import Positive
from tailrace.models.checks import ComputeCapability, require_gpu_sizes, require_plain_decoder
from tailrace.models.registry import routes

Fraction = Annotated[float, msgspec.Meta(gt=0, le=1)]


@routes("Phi3ForCausalLM")
def route(model_config: ModelConfig, llm_args: LlmArgs, compute_capability: ComputeCapability) -> type:

    require_plain_decoder(with_plain_rope(model_config, is_long=False))
    require_gpu_sizes(model_config, llm_args, compute_capability)
    from tailrace.models.phi3.modeling import LongPhi3, Phi3

    short = short_context(model_config)
    return LongPhi3 if short is not None and (llm_args.max_seq_len or 0) > short else Phi3


def rope_of(config: ModelConfig) -> Settings:
    group = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    return Settings(config.value(group, dict[str, Any] | None, None) or {}, f"{group} in {config.origin}")


def short_context(config: ModelConfig) -> int | None:
    """Where LongRoPE's short factors end, if the model has them. Older configs call it by other names."""
    rope = rope_of(config)
    if rope.get("rope_type", rope.get("type")) not in ("longrope", "su", "yarn"):
        return None
    length: int = config.value("original_max_position_embeddings", Size, 4096)
    return length


def rotated_share(config: ModelConfig) -> float:
    share: float = rope_of(config).value(
        "partial_rotary_factor", Fraction, config.value("partial_rotary_factor", Fraction, 1)
    )
    return share


def with_plain_rope(config: ModelConfig, is_long: bool) -> ModelConfig:
    rope = rope_of(config)
    settings = {key: value for key, value in rope.items() if key != "partial_rotary_factor"}
    if (short := short_context(config)) is not None:
        growth = (
            rope.value("factor", Positive | None, None)
            or config.value("max_position_embeddings", Size, 4096) / short
        )
        scale = math.sqrt(1 + math.log(max(growth, 1)) / math.log(max(short, 2)))
        settings = {
            "rope_type": "divisors",
            "rope_theta": rope.get("rope_theta"),
            "divisors": rope.value("long_factor" if is_long else "short_factor", list[Positive]),
            "attention_factor": rope.value("attention_factor", Positive | None, None) or scale,
        }
    changes = {"rope_parameters": settings, "rope_scaling": None, "partial_rotary_factor": None}
    return ModelConfig({**config, **changes}, config.origin)
