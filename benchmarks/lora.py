"""Streams that have LoRA adapters against the same streams with none, in one engine."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.models import MODELS
from benchmarks.summary import Spread
from tailrace import LLM, LoRARequest, SamplingParams
from tailrace.checkpoint import Checkpoint

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def write_adapter(folder: Path, model: str, rank: int, seed: int) -> Path:
    """Random weights for every projection: their values do not change the time."""
    random, tensors = np.random.default_rng(seed), {}
    for name, tensor in Checkpoint.open(model).tensors().items():
        if (module := name.removesuffix(".weight")).rpartition(".")[2] in PROJECTIONS:
            for side, shape in ("A", (rank, tensor.shape[1])), ("B", (tensor.shape[0], rank)):
                values = random.standard_normal(shape, np.float32) / 50
                tensors[f"base_model.model.{module}.lora_{side}.weight"] = values
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": PROJECTIONS}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def run(
    llm: LLM, prompts: list[list[int]], loras: list[LoRARequest | None], tokens: int
) -> tuple[float, float]:
    """Output tokens a second: from start to end, and in the steps in which every stream decodes."""
    steps: list[tuple[int, float]] = []
    llm._service.on_step = lambda report, seconds: steps.append(
        (sum(update.cached_tokens is None for update in report.updates), seconds)
    )
    began = time.perf_counter()
    llm.generate(prompts, SamplingParams(max_tokens=tokens, ignore_eos=True), False, loras)
    whole = len(prompts) * tokens / (time.perf_counter() - began)
    full = [seconds for decoded, seconds in steps if decoded == len(prompts)]
    return whole, len(prompts) * len(full) / sum(full)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="360M")
    parser.add_argument("--quantization", choices=["q8_0", "q4_0"])
    parser.add_argument("--adapters", type=int, default=4)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--prompt", type=int, default=32, help="tokens of each stream")
    parser.add_argument("--tokens", type=int, default=48, help="that each stream generates")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    model = MODELS[args.model]
    with tempfile.TemporaryDirectory() as folder:
        paths = [write_adapter(Path(folder, str(n)), model, args.rank, n) for n in range(args.adapters)]
        llm = LLM(
            model,
            device="cpu",
            quantization=args.quantization,
            speculative_config=None,
            kv_cache_config={"enable_block_reuse": False},
            lora_config={"lora_dir": paths, "max_lora_rank": args.rank, "max_cpu_loras": args.adapters},
        )
    prompts = np.random.default_rng(0).integers(100, 40000, (args.streams, args.prompt)).tolist()
    numbers = [stream % args.adapters for stream in range(args.streams)]
    sides: list[list[LoRARequest | None]] = [[None] * args.streams, [LoRARequest(str(n), n) for n in numbers]]
    rates: list[list[tuple[float, float]]] = [[], []]
    with llm:
        llm.generate([each[:2] for each in prompts], SamplingParams(max_tokens=2), False, sides[1])
        for turn in range(args.rounds):
            for side in (1, 0) if turn % 2 else (0, 1):
                rates[side].append(run(llm, prompts, sides[side], args.tokens))
    for column, name in enumerate(("with prompts", "decoding")):
        plain, ours = ([each[column] for each in side] for side in rates)
        print(
            f"{name:12} {Spread.of(plain).text(1)} tokens/s without; "
            f"{Spread.of_ratios(ours, plain).text(2, 'x')} "
            f"with {args.adapters} adapters of rank {args.rank} over {args.streams} streams"
        )


if __name__ == "__main__":
    main()
