"""Which tokenizer class AutoTokenizer picks for a folder. It is not always the one that the files declare."""

from collections.abc import Callable
from typing import Any

from tailrace.checkpoint import Settings

AS_WRITTEN = "TokenizersBackend"
"""The class that uses tokenizer.json as it is written."""

_OTHER_NAMES_OF_AS_WRITTEN = ("PreTrainedTokenizer", "PythonBackend", "BloomTokenizer")


def _by_model_type(**model_types: str) -> dict[str, str]:
    return {model_type: name for name, listed in model_types.items() for model_type in listed.split()}


# These model types get their class whatever the files declare. Types with no native target are here too,
# because the mocker and the `tokenizer` option read any model's tokenizer.
FORCED_CLASSES = _by_model_type(
    GPT2Tokenizer="hyperclovax_vision_v2",
    Qwen2Tokenizer="qwen2",
    Qwen3_5Tokenizer="qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen4_exp",
    TokenizersBackend="""
        arctic aria chatlm ernie4_5 ernie4_5_moe flex_olmo fuyu glm glm4 glm4_moe glm4_moe_lite glm4v
        glm4v_moe gpt_bigcode granite granitemoe granitemoehybrid granitemoeshared h2ovl_chat hyperclovax
        hyperclovax_vlm internlm2 internlm3 iquestcoder jamba kimi_k25 kimi_linear llava llava_next
        mimo_v2_flash minicpm3 minicpmv minimax_m2 ministral ministral3 mistral mistral3 mistral_large4
        mixtral modernbert molmo molmo2 nemotron olmo2 olmo3 olmo_hybrid persimmon phi3 phi3_v phimoe
        pixtral smolvlm stablelm step3_vl vipllava
    """,
)
# These get theirs when the files declare none.
DEFAULT_CLASSES = FORCED_CLASSES | _by_model_type(
    BertTokenizer="bert",
    GemmaTokenizer="gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text",
    GPT2Tokenizer="gpt2",
    Qwen2Tokenizer="qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe",
    Qwen3_5Tokenizer="qwen3_5_text qwen4 qwen4_moe qwen4_moe_text qwen4_text",
)


def declaring_file(settings: Settings, config: Settings) -> Settings:
    """`settings` is tokenizer_config.json, whose `tokenizer_class` wins over that of config.json."""
    return settings if settings.get("tokenizer_class") else config


def choose_class(settings: Settings, config: Settings, is_byte_level: Callable[[], bool]) -> str:
    """The class's name without `Fast`, as AutoTokenizer picks it when it may run no code of the model's."""
    model_type = config.value("model_type", str | None, None)
    declared: str | None = declaring_file(settings, config).value("tokenizer_class", str | None, None)
    if not declared:
        return DEFAULT_CLASSES.get(model_type, AS_WRITTEN)
    name = declared.removesuffix("Fast")
    # AutoTokenizer corrects the declared class only for a tokenizer that names no code of its own.
    if not _names_own_code(settings):
        if model_type in FORCED_CLASSES:
            return FORCED_CLASSES[model_type]
        if name == "LlamaTokenizer" and is_byte_level():
            return AS_WRITTEN
    return AS_WRITTEN if name in _OTHER_NAMES_OF_AS_WRITTEN else name


def _names_own_code(settings: Settings) -> bool:
    auto_map = settings.value("auto_map", dict[str, Any] | list[Any] | None, None)
    return (auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map) is not None
