"""Toy embedding models and rerankers, with the keys, files and tensor names of the published ones."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

QUERY = "Why is the sky blue?"
TEXTS = ["yes or no", "Crème brûlée, 北京", "Air scatters blue light more than red light. " * 2]

# As the published reranker's template does, it takes its instruction from a system message.
SCORE_TEMPLATE = (
    "{%- set said = messages | map(attribute='role') | list -%}"
    "<|im_start|>user\n<Instruct>: {{ messages[0].content if 'system' in said else 'Search' }}\n"
    "{% for each in messages if each.role != 'system' %}<{{ each.role | title }}>: {{ each.content }}\n"
    "{% endfor %}<|im_end|>\n<|im_start|>assistant\n"
)
CHAT_TEMPLATE = "{% for each in messages if each.role == 'user' %}<|im_start|>{{ each.content }}{% endfor %}"

_SHAPE = {"hidden_size": 16, "intermediate_size": 12, "num_attention_heads": 2, "num_hidden_layers": 2}
_ROBERTA = {"max_position_embeddings": 130, "type_vocab_size": 1, "pad_token_id": 1, "layer_norm_eps": 1e-5}
_MODERN = {
    "num_hidden_layers": 3,
    "max_position_embeddings": 512,
    "layer_norm_eps": 1e-5,  # Only llama.cpp's converter reads it.
    "local_attention": 12,
    "global_attn_every_n_layers": 2,
    "global_rope_theta": 160000.0,
    "local_rope_theta": 50.0,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "cls_token_id": 0,
    "eos_token_id": 2,
    "sep_token_id": 2,
}
_QWEN = {"num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 512, "rope_theta": 1e6}
_QWEN |= {"tie_word_embeddings": True, "rope_scaling": None, "use_sliding_window": False}
_CONFIGS = {"Bert": {"max_position_embeddings": 128}, "ModernBert": _MODERN, "Qwen3": _QWEN}
_CONFIGS |= {"Roberta": _ROBERTA, "XLMRoberta": _ROBERTA}


def byte_tokenizer(family, ends_texts=False):
    specials = {
        "Qwen3": ["<|im_start|>", "<|endoftext|>", "<|im_end|>"],
        "ModernBert": ["[CLS]", "[PAD]", "[SEP]"],
    }.get(family, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    merges = [("y", "e"), ("ye", "s"), ("n", "o"), ("Ġ", "W"), ("Ġ", "A")]
    tokens = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(specials)
    start, pad, end = specials[:3]
    roles = {"pad_token": pad, "eos_token": end}
    if family != "Qwen3":
        between = end if family == "ModernBert" else f"{end} {end}"
        backend.post_processor = processors.TemplateProcessing(
            f"{start} $A {end}", f"{start} $A {between} $B {end}", [(start, 0), (end, 2)]
        )
        roles |= {"bos_token": start, "cls_token": start, "sep_token": end}
    elif ends_texts:
        backend.post_processor = processors.TemplateProcessing(f"$A {pad}", f"$A $B {pad}", [(pad, 1)])
    names = ["input_ids", "attention_mask"]
    return transformers.TokenizersBackend(tokenizer_object=backend, model_input_names=names, **roles)


def save(folder, family, head, tokenizer=None, **changes):
    tokenizer = tokenizer or byte_tokenizer(family)
    keys = _SHAPE | _CONFIGS[family] | {"vocab_size": len(tokenizer)} | changes
    if head == "ForSequenceClassification":
        keys["id2label"] = {0: "LABEL_0"}
    torch.manual_seed(0)
    model = getattr(transformers, family + head)(getattr(transformers, f"{family}Config")(**keys))
    for name, parameter in model.named_parameters():
        parameter.data.normal_(mean=float("norm.weight" in name.lower()), std=0.3)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    # transformers writes newer keys for RoPE and the windows than the published configs have.
    saved = json.loads((folder / "config.json").read_text())
    older = {key: value for key, value in saved.items() if key not in ("rope_parameters", "layer_types")}
    return write(folder, config=older | keys)


def write(folder, **files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def with_pooling(folder, mode, **files):
    modules = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    listed = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(modules.items())
    ]
    pooling = {
        "word_embedding_dimension": 16,
        "pooling_mode_mean_tokens": False,
        f"pooling_mode_{mode}": True,
    }
    return write(folder, modules=listed, **{"1_Pooling/config": pooling}, **files)


def qwen3_embedding(folder):
    """Its config names a causal LM, but its tensors are a base model's."""
    tokenizer = byte_tokenizer("Qwen3", ends_texts=True)
    tokenizer.chat_template = CHAT_TEMPLATE
    save(folder, "Qwen3", "Model", tokenizer, architectures=["Qwen3ForCausalLM"])
    library = {"prompts": {"query": "Instruct: Search\nQuery:", "document": ""}, "default_prompt_name": None}
    return with_pooling(folder, "lasttoken", config_sentence_transformers=library)


def qwen3_chat(folder, template=CHAT_TEMPLATE, **changes):
    tokenizer = byte_tokenizer("Qwen3")
    tokenizer.chat_template = template
    return save(folder, "Qwen3", "ForCausalLM", tokenizer, **changes)


def qwen3_reranker(folder, **changes):
    from sentence_transformers import CrossEncoder

    source = qwen3_chat(folder / "source", SCORE_TEMPLATE, **changes)
    model = CrossEncoder(str(source), prompts={"query": "Find the answer"}, default_prompt_name="query")
    model.save(str(folder / "saved"), create_model_card=False)
    return folder / "saved"
