"""Remakes the GGUF toys, and llama-server's results for them: python -m tests.encoders.make_gguf"""

import json
import os
import socket
import string
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers
import urllib3

from tests.encoders import toys
from tests.encoders.toys import QUERY, TEXTS
from tests.support.llama_cpp import PEERS, llama_cpp_source

FILES = Path(__file__).parent / "files"
RESULTS = FILES / "llama_server.json"

# The converter knows a pre-tokenizer only by the hash of a published vocabulary's output.
# sentencepiece's own schema may need a newer protobuf than is installed, so it gets transformers' copy.
_CONVERT = """
import sys, convert_hf_to_gguf, sentencepiece
from conversion.base import TextModel
from transformers.utils import sentencepiece_model_pb2_new
sentencepiece.sentencepiece_model_pb2 = sentencepiece_model_pb2_new
name = sys.argv.pop()
TextModel.get_vocab_base_pre = lambda *_: name
convert_hf_to_gguf.main()
"""


def _bert(folder):
    letters = "abcdefghijklmnopqrstuvwxyz"
    tokens = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *letters,
        *(f"##{each}" for each in letters),
        *",.",
    ]
    tokenizer = transformers.BertTokenizer({token: index for index, token in enumerate(tokens)})
    return toys.with_pooling(toys.save(folder, "Bert", "Model", tokenizer), "cls_token")


def _xlm_roberta(folder, head):
    from transformers.utils.sentencepiece_model_pb2_new import ModelProto

    words = ["▁", "▁the", "▁light", "▁blue", "▁or", "re", "er", *string.ascii_letters, *",.?"]
    pieces = [(word, -2 - index / 64) for index, word in enumerate(words)]
    specials = [(name, 0.0) for name in ("<s>", "<pad>", "</s>", "<unk>")]
    tokenizer = transformers.XLMRobertaTokenizer(vocab=[*specials, *pieces, ("<mask>", 0.0)])
    toys.save(folder, "XLMRoberta", head, tokenizer)
    model, kinds = ModelProto(), ModelProto.SentencePiece
    for name, kind in ("<unk>", kinds.UNKNOWN), ("<s>", kinds.CONTROL), ("</s>", kinds.CONTROL):
        model.pieces.add(piece=name, type=kind)
    for word, score in pieces:
        model.pieces.add(piece=word, score=score)
    (folder / "sentencepiece.bpe.model").write_bytes(model.SerializeToString())
    return folder


def _classifier(family, **changes):
    return lambda folder: toys.save(folder, family, "ForSequenceClassification", **changes)


TOYS = {
    "bert": (_bert, "bert-bge"),
    "roberta-reranker": (_classifier("Roberta"), "roberta-bpe"),
    "xlm-roberta": (lambda folder: toys.with_pooling(_xlm_roberta(folder, "Model"), "cls_token"), "default"),
    "xlm-roberta-reranker": (lambda folder: _xlm_roberta(folder, "ForSequenceClassification"), "default"),
    "modernbert": (
        lambda folder: toys.with_pooling(toys.save(folder, "ModernBert", "Model"), "mean_tokens"),
        "modern-bert",
    ),
    "modernbert-reranker": (_classifier("ModernBert", classifier_pooling="mean"), "modern-bert"),
    "qwen3-embedding": (toys.qwen3_embedding, "qwen2"),
    "qwen3-reranker": (toys.qwen3_chat, "qwen2"),  # The converter goes by the folder's name.
}


def convert(source, file, pre_tokenizer, kind="f32"):
    paths = os.pathsep.join(map(str, (llama_cpp_source(), PEERS.llama_helpers())))
    command = [sys.executable, "-c", _CONVERT, source, "--outtype", kind, "--outfile", file, pre_tokenizer]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": paths})


def ask_llama_server(file):
    reranks = "reranker" in file.name
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} -t 1 -np 1 -fa off -ctk f32 -ctv f32".split()
    server = subprocess.Popen(
        [
            PEERS.llama_binaries() / "llama-server",
            "-m",
            file,
            *options,
            "--rerank" if reranks else "--embeddings",
        ]
    )
    body = {"query": QUERY, "documents": TEXTS} if reranks else {"input": TEXTS}
    url = f"http://127.0.0.1:{port}/v1/{'rerank' if reranks else 'embeddings'}"
    retry = urllib3.Retry(8, backoff_factor=0.2, status_forcelist=[503], allowed_methods=None)
    try:
        reply = urllib3.request("POST", url, json=body, retries=retry, timeout=60).json()
        items = sorted(reply["results" if reranks else "data"], key=lambda each: each["index"])
        return [each["relevance_score" if reranks else "embedding"] for each in items]
    finally:
        server.terminate()
        server.wait()


if __name__ == "__main__":
    FILES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name, (save, pre_tokenizer) in TOYS.items():
            convert(save(Path(scratch, name)), FILES / f"{name}.gguf", pre_tokenizer)
    RESULTS.write_text(json.dumps({name: ask_llama_server(FILES / f"{name}.gguf") for name in TOYS}) + "\n")
