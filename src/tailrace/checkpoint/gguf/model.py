"""The supported GGUF architectures, and a model's parts joined into one config and one set of tensors."""

from functools import partial
from typing import Any, NamedTuple

from tailrace.checkpoint.files import Settings
from tailrace.checkpoint.gguf.families.decoder import Decoder
from tailrace.checkpoint.gguf.families.deepseek_moe import Glm4Moe, MiniMaxM2
from tailrace.checkpoint.gguf.families.dense import (
    Gemma3,
    GptOss,
    Llama,
    Phi3,
    Qwen2,
    Qwen3Moe,
    SmolLM3,
)
from tailrace.checkpoint.gguf.families.encoders import Bert, ModernBert, Qwen3OrPooled
from tailrace.checkpoint.gguf.families.gemma4 import Gemma4
from tailrace.checkpoint.gguf.families.hybrid import Qwen3Next, Qwen35, Qwen35Moe
from tailrace.checkpoint.gguf.families.mla import Deepseek2, Deepseek32, GlmDsa
from tailrace.checkpoint.gguf.families.nemotron_h import NemotronH
from tailrace.checkpoint.gguf.families.qwen4_exp import Qwen4Exp
from tailrace.checkpoint.gguf.families.wrapped import Mistral3, Qwen3VL, Qwen3VLMoe
from tailrace.checkpoint.gguf.file_names import parts_of
from tailrace.checkpoint.gguf.header import Header, locate_tensors, read_header, read_remote_header
from tailrace.checkpoint.gguf.keys import Keys
from tailrace.checkpoint.gguf.vocabulary import read_generation
from tailrace.checkpoint.hub import HubSnapshot
from tailrace.checkpoint.model_config import GenerationDefaults, ModelConfig
from tailrace.checkpoint.source import Source
from tailrace.checkpoint.tensor import ArrayRef, TensorRef
from tailrace.errors import CheckpointError

_FAMILIES: dict[str, type[Decoder]] = {
    "llama": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3OrPooled,
    "qwen3moe": Qwen3Moe,
    "qwen3vl": Qwen3VL,
    "qwen3vlmoe": Qwen3VLMoe,
    "qwen3next": Qwen3Next,
    "qwen35": Qwen35,
    "qwen35moe": Qwen35Moe,
    "qwen4exp": Qwen4Exp,
    "gpt-oss": GptOss,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "mistral3": Mistral3,
    "phi3": Phi3,
    "smollm3": SmolLM3,
    "deepseek2": Deepseek2,
    "deepseek32": Deepseek32,
    "glm-dsa": GlmDsa,
    "glm4moe": Glm4Moe,
    "minimax-m2": MiniMaxM2,
    "nemotron_h": NemotronH,
    "nemotron_h_moe": NemotronH,
    "bert": Bert,
    "modern-bert": ModernBert,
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

# These tensors become part of the config. Each holds one number for each of RoPE's frequencies.
_ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_MAX_ROPE_BYTES = 2**16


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


class GgufModel(NamedTuple):
    metadata: Settings
    config: ModelConfig
    generation: GenerationDefaults
    tensors: dict[str, TensorRef]


def read_model(source: Source, file_name: str) -> GgufModel:
    """Downloads no weights: of a part that is not cached, it reads only the header from the hub."""
    parts = parts_of(file_name)
    if len(parts) > 1 and (missing := sorted(set(parts).difference(source.file_names()))):
        more = f", nor are {len(missing) - 1} more" if len(missing) > 1 else ""
        raise CheckpointError(
            f"{source.name} is split into {len(parts)} parts, and {missing[0]} is not there{more}."
        )
    first = _read_part(source, parts, 0)
    metadata = first.metadata
    family = supported_family(metadata)
    stored: dict[str, TensorRef] = {}
    for index, part in enumerate(parts):
        for tensor in locate_tensors(_read_part(source, parts, index) if index else first):
            if (other := stored.setdefault(tensor.name, tensor)) is not tensor:
                raise CheckpointError(
                    f"Tensor {tensor.name!r} is in {other.path} and again in {tensor.path}."
                )
            is_of_config = tensor.name in _ROPE_TENSORS and tensor.nbytes <= _MAX_ROPE_BYTES
            if is_of_config and (hub := _hub_if_missing(source, part)):
                stored[tensor.name] = _read_from_hub(hub, part, tensor)
    if (count := metadata.value("split.tensors.count", int, len(stored))) != len(stored):
        raise CheckpointError(f"{first.path} calls for {count} tensors, but its parts hold {len(stored)}.")
    config, tensors = family.convert(stored)
    return GgufModel(metadata, config, read_generation(metadata), tensors)


def read_metadata(source: Source, file_name: str) -> Settings:
    """For the tokenizer alone, which any architecture can give."""
    parts = parts_of(file_name)
    source.fetch(parts[:1])  # Nothing else would cache it, and the next start may have no network.
    return _read_part(source, parts, 0).metadata


def _hub_if_missing(source: Source, name: str) -> HubSnapshot | None:
    return source if isinstance(source, HubSnapshot) and source.missing([name]) else None


def _read_from_hub(hub: HubSnapshot, part: str, tensor: TensorRef) -> ArrayRef:
    import numpy as np

    raw, _ = hub.read_range(part, tensor.offset, tensor.offset + tensor.nbytes)
    data = np.frombuffer(raw, np.uint8).reshape(tensor.shape[0], -1)
    return ArrayRef(tensor.name, tensor.path, 0, tensor.nbytes, tensor.dtype, tensor.shape, data=data)


def _read_part(source: Source, parts: list[str], index: int) -> Header:
    path = source.folder / parts[index]
    if hub := _hub_if_missing(source, parts[index]):
        header = read_remote_header(path, partial(hub.read_range, parts[index]))
    else:
        header = read_header(path)
    # A file that was merged from its parts has a count of 0.
    number, count = (
        header.metadata.value("split.no", int, 0),
        header.metadata.value("split.count", int, 0) or 1,
    )
    if (number, count) != (index, len(parts)):
        raise CheckpointError(
            f"{header.path} is part {number + 1} of {count}, which its name does not say. "
            f"Parts are found by name: it must end in -{number + 1:05}-of-{count:05}.gguf."
        )
    return header
