"""Small tokenizers in the layouts that real checkpoints use."""

import json
from functools import cache

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

CORPUS = [
    "Hello world, the quick brown fox jumps over the lazy dog. It's 2024; they've 12345 items!",
    "def main():\n    return  42\n\n\n\tprint('é café naïve')  # [INST] HelloWorld a/b\n",
    "щука 🦀 щука 🦀 你好世界 你好",
] * 4
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
CHATML = (
    "{{ bos_token or '' }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@cache
def _trained(byte_level):
    tokenizer = Tokenizer(models.BPE())
    if byte_level:
        # No splitting while training, so that the merges tell one word pattern from another.
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet, corpus = pre_tokenizers.ByteLevel.alphabet(), CORPUS
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        alphabet, corpus = [], [line for line in CORPUS if "🦀" not in line]
    trainer = trainers.BpeTrainer(
        vocab_size=420, initial_alphabet=alphabet, max_token_length=6, show_progress=False
    )
    tokenizer.train_from_iterator(corpus, trainer)
    return tokenizer.to_str()


def added(content, special=True, **flags):
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {"content": content, **plain, "special": special, **flags}


def _with_tokens(document, tokens, bos):
    vocab = document["model"]["vocab"]
    new_ids = iter(range(len(vocab), len(vocab) + len(tokens)))
    ids = {t["content"]: vocab[t["content"]] if t["content"] in vocab else next(new_ids) for t in tokens}
    document["added_tokens"] = [{"id": ids[token["content"]], **token} for token in tokens]
    if bos:
        single = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        document["post_processor"] = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {bos: {"id": bos, "ids": [ids[bos]], "tokens": [bos]}},
        }
    return document


def byte_level_document(bos=None):
    """As Llama 3 has it."""
    document = json.loads(_trained(True))
    split = {"type": "Split", "pattern": {"Regex": LLAMA3_WORDS}, "behavior": "Isolated", "invert": False}
    document["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, BYTE_LEVEL]}
    document["decoder"] = BYTE_LEVEL
    document["model"]["ignore_merges"] = True
    tokens = [
        *map(added, ["<|endoftext|>", "<|im_start|>", "<s>"]),
        added("</s>", lstrip=True, rstrip=True),
        added("<think>", special=False),
        added("<｜tool▁call é｜>", special=False, normalized=True),
    ]
    return _with_tokens(document, tokens, bos)


def sentencepiece_document(bos="<s>", **stages):
    """As Llama 2 has it."""
    document = json.loads(_trained(False))
    model = document["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    model.update(vocab={piece: i for i, piece in enumerate(pieces)}, unk_token="<unk>")
    model.update(byte_fallback=True, fuse_unk=True)
    to_space = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    from_space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    document.update(
        normalizer={"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, from_space]},
        pre_tokenizer=None,
        decoder={
            "type": "Sequence",
            "decoders": [to_space, {"type": "ByteFallback"}, {"type": "Fuse"}, strip],
        },
    )
    tokens = [*map(added, ["<unk>", "<s>", "</s>", "<|im_start|>"]), added("<think>", False, normalized=True)]
    return _with_tokens(document | stages, tokens, bos)


def write_tokenizer(folder, document, model_type="llama", *, list_tokens=True, files=None, **settings):
    """`settings` go to tokenizer_config.json; `files` maps more names to text or JSON."""
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHATML} | settings
    if list_tokens and document:
        tokens = [dict(token) for token in document["added_tokens"]]
        settings.setdefault("added_tokens_decoder", {token.pop("id"): token for token in tokens})
    contents = {
        "config.json": {"model_type": model_type},
        "tokenizer.json": document,
        "tokenizer_config.json": {key: value for key, value in settings.items() if value is not ...},
    }
    for name, content in (contents | (files or {})).items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return folder


def vocab_and_merges():
    document = byte_level_document()
    return {
        "vocab.json": document["model"]["vocab"],
        "merges.txt": "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in document["model"]["merges"]),
        "added_tokens.json": {token["content"]: token["id"] for token in document["added_tokens"]},
    }
