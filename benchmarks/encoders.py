"""Embedding and reranking beside transformers and ONNX Runtime, text in and numbers out.

Needs `pip install onnx onnxruntime` in the test environment. The peers get their texts sorted by length,
and their best batch size. ONNX Runtime runs both the plain export and its own optimizer's rewrite.
"""

import argparse
import os
import random
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from tailrace import LLM, host

MODELS = {"embed": "sentence-transformers/all-MiniLM-L6-v2", "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2"}
QUERY = "How does Python decide which exception handler runs?"
BATCH_SIZES = (1, 2, 4, 8, 16, 32)
INPUT_NAMES = ["input_ids", "attention_mask", "token_type_ids"]

Run = Callable[[list[str]], np.ndarray]
Forward = Callable[[dict[str, np.ndarray]], np.ndarray]


def sentences(count: int) -> list[str]:
    """From the language reference that comes with Python."""
    found = re.split(r"(?<=[.?]) ", " ".join(" ".join(topics.values()).split()))
    return random.Random(0).sample(sorted({each for each in found if 15 < len(each) < 400}), count)


def in_sorted_batches(task: str, tokenizer: Any, forward: Forward, size: int, texts: list[str]) -> np.ndarray:
    encoded = tokenizer(texts) if task == "embed" else tokenizer([QUERY] * len(texts), texts)
    order = np.argsort([len(ids) for ids in encoded["input_ids"]])
    outputs = []
    for start in range(0, len(texts), size):
        rows = order[start : start + size]
        longest = len(encoded["input_ids"][rows[-1]])
        batch = {
            name: np.array([encoded[name][row] + [0] * (longest - len(encoded[name][row])) for row in rows])
            for name in INPUT_NAMES
        }
        output = forward(batch)
        if task == "embed":
            output = np.einsum("btd,bt->bd", output, batch["attention_mask"].astype(np.float32))
            output /= np.linalg.norm(output, axis=1, keepdims=True)
        outputs.append(output)
    return np.concatenate(outputs)[np.argsort(order)].squeeze()


def peers(task: str, threads: int, folder: Path) -> Iterator[tuple[str, Forward]]:
    import onnxruntime
    import torch
    import transformers
    from onnxruntime.transformers.optimizer import optimize_model

    onnxruntime.disable_telemetry_events()
    torch.set_num_threads(threads)
    kind = transformers.AutoModel if task == "embed" else transformers.AutoModelForSequenceClassification

    class Positional(torch.nn.Module):
        def __init__(self, attention: str) -> None:
            super().__init__()
            self.model = kind.from_pretrained(MODELS[task], attn_implementation=attention)

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return self.model(**dict(zip(INPUT_NAMES, inputs, strict=True)))[0]

    def in_torch(model: Positional, batch: dict[str, np.ndarray]) -> np.ndarray:
        with torch.inference_mode():
            return model(*(torch.from_numpy(batch[name]) for name in INPUT_NAMES)).numpy()

    yield "transformers", partial(in_torch, Positional("sdpa").eval())

    plain, optimized = str(folder / "plain.onnx"), str(folder / "optimized.onnx")
    example = (torch.ones(2, 9).long(), torch.tensor([[1] * 9, [1] * 5 + [0] * 4]), torch.zeros(2, 9).long())
    axes = {name: {0: "texts", 1: "tokens"} for name in INPUT_NAMES}
    torch.onnx.export(
        Positional("eager").eval(), example, plain, input_names=INPUT_NAMES, dynamic_axes=axes, dynamo=False
    )
    exports = {"ONNX Runtime": plain}
    if task == "embed":  # An older export, whose attention the optimizer knows how to fuse.
        from huggingface_hub import hf_hub_download

        exports["ONNX Runtime, published export"] = plain = hf_hub_download(
            "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
        )
    optimize_model(plain, "bert", num_heads=12, hidden_size=384).save_model_to_file(optimized)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    for name, path in (exports | {"ONNX Runtime, optimized": optimized}).items():
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        yield name, lambda batch, session=session: session.run(None, batch)[0]


def rate(run: Run, texts: list[str]) -> float:
    time.sleep(0.3)  # Another engine's threads may still be spinning.
    began = time.perf_counter()
    run(texts)
    return len(texts) / (time.perf_counter() - began)


def compare(task: str, texts: list[str], rounds: int) -> None:
    from transformers import AutoTokenizer

    threads, tokenizer = host.default_threads()[0], AutoTokenizer.from_pretrained(MODELS[task])
    theirs: dict[str, Run] = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, forward in peers(task, threads, Path(folder)):
            runs = {size: partial(in_sorted_batches, task, tokenizer, forward, size) for size in BATCH_SIZES}
            runs[BATCH_SIZES[-1]](texts[:64])
            size = max(runs, key=lambda size: rate(runs[size], texts))
            theirs[f"{name}, batches of {size}"] = runs[size]
    ours: dict[str, Run] = {}
    for dtype in "float32", "bfloat16":
        llm = LLM(MODELS[task], dtype=dtype, device="cpu")
        ours[f"Tailrace, {dtype}"] = llm.embed if task == "embed" else partial(llm.score, QUERY)
    engines = theirs | ours
    outputs = {name: run(texts) for name, run in engines.items()}
    truth = next(iter(outputs.values()))
    rates = [{name: rate(run, texts) for name, run in engines.items()} for _ in range(rounds)]
    medians = {name: statistics.median(each[name] for each in rates) for name in engines}
    best = max(theirs, key=medians.__getitem__)
    lengths = [len(ids) for ids in tokenizer(texts)["input_ids"]]
    print(
        f"{task}: {len(texts)} texts of {min(lengths)} to {max(lengths)} tokens, mean {np.mean(lengths):.0f}"
    )
    for name, median in medians.items():
        ratios = [each[name] / each[best] for each in rates]
        print(
            f"  {name:50} {median:5.0f} texts/s  {statistics.median(ratios):.2f}x ({min(ratios):.2f} to "
            f"{max(ratios):.2f})  largest difference {np.abs(outputs[name] - truth).max():.1e}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--texts", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    for task in args.tasks:
        compare(task, sentences(args.texts), args.rounds)


if __name__ == "__main__":
    main()
