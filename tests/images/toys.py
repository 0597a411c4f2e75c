"""Tiny random vision-language checkpoints, each with its family's processor and a template in its style."""

import json
from unittest import mock

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.toy import LATENT, OWN_SIZES, QUERY_SCALING

FAMILIES = ("llava", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen4_exp", "gemma3")
"""Those whose processors need no torchvision."""
ON_AUTODEPLOY = ("llava", "qwen2_5_vl")
CONTEXT = 2048

_SPECIAL = {
    "llava": {"image_token": "<image>"},
    "qwen": {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    },
    "mistral3": {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
    "kimi_k25": {"image_token": "<|media_pad|>"},
    "gemma3": {
        "boi_token": "<start_of_image>",
        "image_token": "<image_soft_token>",
        "eoi_token": "<end_of_image>",
    },
}
# As LLaVA's own: images come first, content must be a list, and the tokenizer adds the first token.
_LLAVA_TEMPLATE = (
    "{% for m in messages %}{{ m.role | upper }}: "
    "{% for _ in m.content | selectattr('type', 'equalto', 'image') %}{{ '<image>\\n' }}{% endfor %}"
    "{% for part in m.content | selectattr('type', 'equalto', 'text') %}{{ part.text }} {% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role + '\\n' }}{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}{{ 'assistant\\n' }}{% endif %}"
)
_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
}
_VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}


def save_toy(folder, family, **text_keys):
    transformers.logging.disable_progress_bar()
    tokenizer = _tokenizer(_SPECIAL["qwen" if "qwen" in family else family])
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    text = _TEXT | ids | {"vocab_size": len(tokenizer), "pad_token_id": None} | text_keys
    make = {"llava": _llava, "gemma3": _gemma3, "mistral3": _mistral3, "kimi_k25": _kimi_k25}.get(
        family, _qwen
    )
    config, image_processor, settings, template = make(family, tokenizer, text)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for key, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(std=1.5 * parameter[0].numel() ** -0.5)
        else:
            parameter.data.normal_(mean=float("norm" in key or "ln_" in key), std=0.3)
    for part in model, tokenizer, image_processor:
        part.save_pretrained(folder)
    if family == "qwen3_vl_moe":  # Its published stacks of experts are [expert, input, output].
        tensors, own = load_file(folder / "model.safetensors"), model.state_dict()
        stacks = {name: each.mT.contiguous() for name, each in own.items() if ".experts." in name}
        save_file(tensors | stacks, folder / "model.safetensors", {"format": "pt"})
    if family == "kimi_k25":  # transformers saves the language model's layers as "blocks", like the tower's.
        tensors = load_file(folder / "model.safetensors")
        published = {name.replace("model.blocks.", "model.layers."): each for name, each in tensors.items()}
        save_file(published, folder / "model.safetensors", {"format": "pt"})
    kind = transformers.PROCESSOR_MAPPING[type(config)].__name__
    (folder / "processor_config.json").write_text(json.dumps({"processor_class": kind, **settings}))
    (folder / "chat_template.jinja").write_text(template)
    return folder


def load_processor(folder):
    """transformers' own, put together without our loader. Only Qwen's unused video part is stood in for."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if "qwen" not in config.model_type:
        return transformers.AutoProcessor.from_pretrained(folder, backend="pil")
    kind = transformers.PROCESSOR_MAPPING[type(config)]
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        return kind(
            transformers.Qwen2VLImageProcessorPil.from_pretrained(folder),
            transformers.AutoTokenizer.from_pretrained(folder),
            chat_template=(folder / "chat_template.jinja").read_text(),
        )


def _tokenizer(special):
    """Bytes, and runs of line breaks, which join the text to what Gemma's images expand to."""
    symbols = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĊĊĊ", "<s>", "</s>"]
    vocabulary = {symbol: number for number, symbol in enumerate(symbols)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", vocabulary["<s>"])]
    )
    return transformers.TokenizersBackend(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", extra_special_tokens=special
    )


def _llava(_, tokenizer, text):
    config = transformers.LlavaConfig(
        text_config=text | {"model_type": "llama"},
        vision_config=_VISION | {"model_type": "clip_vision_model", "image_size": 112, "patch_size": 14},
        image_token_index=tokenizer.image_token_id,
    )
    images = transformers.CLIPImageProcessorPil(
        size={"shortest_edge": 112}, crop_size={"height": 112, "width": 112}
    )
    settings = {"patch_size": 14, "vision_feature_select_strategy": "default"}
    return config, images, settings | {"num_additional_image_tokens": 1}, _LLAVA_TEMPLATE


def _gemma3(_, tokenizer, text):
    layers = {"head_dim": 16, "sliding_window": 48, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3Config(
        text_config=text | layers | {"query_pre_attn_scalar": 16},
        vision_config=_VISION | {"image_size": 96, "patch_size": 8},
        mm_tokens_per_image=36,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    images = transformers.Gemma3ImageProcessorPil(size={"height": 96, "width": 96})
    return config, images, {"image_seq_length": 36}, _TEMPLATE.replace("IMAGE", "<start_of_image>")


def _mistral3(_, tokenizer, text):
    config = transformers.Mistral3Config(
        text_config={"model_type": "ministral3", "head_dim": 16, "rope_parameters": dict(QUERY_SCALING)}
        | text,
        vision_config=_VISION
        | {"model_type": "pixtral", "head_dim": 16, "image_size": 224, "patch_size": 14},
        image_token_index=tokenizer.image_token_id,
        tie_word_embeddings=False,
    )
    images = transformers.PixtralImageProcessorPil(size={"longest_edge": 224}, patch_size=14)
    return config, images, {"patch_size": 14, "spatial_merge_size": 2}, _TEMPLATE.replace("IMAGE", "[IMG]")


def _kimi_k25(_, tokenizer, text):
    """Its own image processor cannot be built without torchvision, so the file is another's."""
    config = transformers.Kimi_K25Config(
        text_config=LATENT | text | {"num_key_value_heads": text["num_attention_heads"]},
        vision_config=_VISION | {"pos_emb_height": 4, "pos_emb_width": 4},
        projection_hidden_size=_VISION["hidden_size"],
        image_token_id=tokenizer.image_token_id,
        tie_word_embeddings=False,
    )
    return config, transformers.Qwen2VLImageProcessorPil(), {}, _TEMPLATE.replace("IMAGE", "<|media_pad|>")


def _qwen(family, tokenizer, text):
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 2, 2]}
    if family == "qwen3_vl_moe":
        text = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24} | text
    if family.startswith("qwen3_vl"):
        vision |= {"patch_size": 16, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 64}
        text, rope = text | {"head_dim": 16}, rope | {"mrope_interleaved": True}
    elif family in ("qwen3_5", "qwen4_exp"):
        vision |= {"patch_size": 16, "num_position_embeddings": 64}
        text = text | OWN_SIZES[family] | {"head_dim": 16, "indexer_head_dim": 16}
    else:
        vision |= {"patch_size": 14, "fullatt_block_indexes": [1]}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=text | {"rope_parameters": rope},
        vision_config=vision,
        **{f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in _SPECIAL["qwen"].items()},
    )
    images = transformers.Qwen2VLImageProcessorPil(
        patch_size=vision["patch_size"], size={"shortest_edge": 64**2, "longest_edge": 2048**2}
    )
    return config, images, {}, _TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
