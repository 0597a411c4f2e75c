"""Which GGUF architectures are read, and the keys that rule a file out."""

from typing import Any

from tailrace.checkpoint.gguf.families.decoder import Decoder
from tailrace.checkpoint.gguf.families.gemma3 import Gemma3
from tailrace.checkpoint.gguf.families.gpt_oss import GptOss
from tailrace.checkpoint.gguf.families.latent import Deepseek2, GlmDsa
from tailrace.checkpoint.gguf.families.llama import Llama
from tailrace.checkpoint.gguf.families.phi3 import Phi3
from tailrace.checkpoint.gguf.families.qwen import Qwen2, Qwen3, Qwen3Moe
from tailrace.checkpoint.gguf.families.qwen4_exp import Qwen4Exp
from tailrace.checkpoint.gguf.keys import Keys
from tailrace.checkpoint.settings import Settings
from tailrace.errors import CheckpointError

_FAMILIES: dict[str, type[Decoder]] = {
    "llama": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3moe": Qwen3Moe,
    "qwen4exp": Qwen4Exp,
    "gpt-oss": GptOss,
    "gemma3": Gemma3,
    "phi3": Phi3,
    "deepseek2": Deepseek2,
    "glm-dsa": GlmDsa,
}

# Keys that change a model's answers, with the values at which they do not. A family may read some.
_NOT_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "expert_count": (0,),
    "expert_gating_func": (0, 1),
    "expert_group_count": (0, 1),
    "expert_shared_count": (0,),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.scale": (0,),
    "attention.sliding_window_pattern": (),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
    "nextn_predict_layers": (0,),
    "pooling_type": (0,),
    "rope.dimension_sections": ([0, 0, 0, 0],),
    "rope.scaling.alpha": (0,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
}
_ROTATED_WEIGHTS = "prism.hadamard.version"


def supported_family(metadata: Settings) -> Decoder:
    """Needs no tensor, so that a model that cannot run is refused before its other parts download."""
    if (kind := metadata.value("general.type", str, "model")) != "model":
        raise CheckpointError(f"{metadata.origin} is not a model: its general.type is {kind!r}.")
    architecture: str = metadata.value("general.architecture", str)
    if architecture not in _FAMILIES:
        raise CheckpointError(
            f"{metadata.origin} has the GGUF architecture {architecture!r}; "
            f"supported: {', '.join(_FAMILIES)}."
        )
    if _ROTATED_WEIGHTS in metadata:
        raise CheckpointError(f"{metadata.origin} sets {_ROTATED_WEIGHTS}, which is not implemented.")
    keys, family = Keys(metadata, architecture), _FAMILIES[architecture]
    for key, neutral in _NOT_IMPLEMENTED.items():
        if key not in family.reads:
            keys.require(key, *neutral)
    return family(keys)
