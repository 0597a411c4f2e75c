"""The tokenizers and texts whose ids from llama.cpp are recorded in `files/token_ids.json`."""

from tailrace.text.gguf_pipeline import PRE_TOKENIZERS
from tests.text.toy_tokenizers import CORPUS

# Each is a file, and the keys that are changed in it.
TOKENIZERS = {
    "sentencepiece": ("llama", {}),
    "sentencepiece, no space": ("llama", {"tokenizer.ggml.add_space_prefix": False}),
    "sentencepiece, no bos": ("llama", {"tokenizer.ggml.add_bos_token": False}),
    "sentencepiece, eos": ("llama", {"tokenizer.ggml.add_eos_token": True}),
    "phi3": ("phi3", {"general.name": "Phi-3"}),
    **{
        name: ("llama3", {"tokenizer.ggml.pre": name, "tokenizer.ggml.add_bos_token": None})
        for name in PRE_TOKENIZERS
    },
}
TEXTS = [
    " ".join(CORPUS[:3]),
    "  Hello   world\r\n\n \tIT'S 2024  12345 e\u0301 ЩукаЩука a/b!/\n\x7f      ",
    "<s>Hello</s> the<|im_start|>dog<think><think> <|endoftext|>[PAD439]",
    "<|im_start|>\n they've.main(你好世界 café\u0301 12345你好<s> dog</s> the",
]
