"""Slices of the large families against the GPU's limits, and gpt-oss-20b's throughput."""

import gc
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks import slices
from benchmarks.gpu import cells
from benchmarks.gpu.driver import Driver
from benchmarks.workers.protocol import Timing
from benchmarks.workloads import Workload
from tailrace.backends.cuda import CudaBackend
from tailrace.backends.interface import Limits, Work
from tailrace.checkpoint import Checkpoint
from tailrace.config import LlmArgs
from tailrace.ops.cuda.device import IS_INTERPRETED

# TensorRT-LLM's figure for gpt-oss-20b on one H100, at 1,000 in and 1,000 out.
PUBLISHED_TOKENS_PER_SECOND = 11_557
GPT_OSS_LAYERS = 24

DECODE, PREFILL, THROUGHPUT = (
    (Workload(1, 1, 2, "steps"), Workload(1, 3, 1, "prompt"), Workload(2, 2, 2, "output"))
    if IS_INTERPRETED
    else (Workload(1, 16, 257, "steps"), Workload(1, 4096, 1, "prompt"), Workload(512, 1000, 1000, "output"))
)
# A family ignores the keys that are not its own.
TOY = {
    **dict.fromkeys(
        ("hidden_size", "intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 32
    ),
    **dict.fromkeys(
        ("head_dim", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "index_head_dim"),
        16,
    ),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "indexer_head_dim", "hc_lowrank"), 8),
    **dict.fromkeys(("num_attention_heads", "num_experts_per_tok", "index_n_heads", "hc_count"), 2),
    **dict.fromkeys(
        (
            "num_key_value_heads",
            "linear_num_key_heads",
            "linear_num_value_heads",
            "heads_per_ngram",
            "n_group",
            "topk_group",
        ),
        1,
    ),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    "vocab_size": 512,
    "eos_token_id": 2,
    "ngram_vocab_size_base": 50,
    "full_attention_interval": 2,
}


def config_of(name: str) -> dict[str, Any]:
    config = slices.SLICES[name]
    if IS_INTERPRETED:
        latent = {"kv_lora_rank": 16} if "n_routed_experts" in config else {}
        return config | TOY | latent | {"num_hidden_layers": 1 if latent else 2}
    return config | {"num_hidden_layers": GPT_OSS_LAYERS} if name == "gpt-oss" else config


def main() -> None:
    limits = cells.card_limits()
    for name in slices.SLICES:
        measure(name, limits)
        gc.unfreeze()
        gc.collect()
        torch.cuda.empty_cache()


def measure(name: str, limits: Limits) -> None:
    workloads = [DECODE, PREFILL, *[THROUGHPUT] * (name == "gpt-oss")]
    args = LlmArgs.parse(
        {
            "model": name,
            "max_seq_len": 64 if IS_INTERPRETED else 8192,
            "max_batch_size": max(workload.requests for workload in workloads),
            "kv_cache_config": {"free_gpu_memory_fraction": 0.9, "max_reuse_bytes": 0},
        }
    )
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Checkpoint.open(str(slices.write(config_of(name), Path(folder))))
        began = time.perf_counter()
        backend = CudaBackend(checkpoint, args)
    print(f"\nLoaded in {time.perf_counter() - began:.0f} s: {backend.info.summary}")
    gc.freeze()
    driver = Driver(backend, args)

    def run(workload: Workload, new_tokens: int) -> tuple[Timing, Work]:
        before = backend.work()
        timing = driver.generate(workload.fresh_prompts(backend.info.vocab_size), new_tokens)
        return timing, backend.work() - before

    try:
        _, prompt_work = run(DECODE, 1)
        cells.print_heading("Tailrace", "Tokens/s", "Share", "Of")
        for workload in workloads:
            runs = [run(workload, workload.new_tokens) for _ in range(cells.rounds_of(workload))]
            timing, work = sorted(runs, key=lambda each: workload.tokens_per_second(each[0]))[len(runs) // 2]
            rate = workload.tokens_per_second(timing)
            if workload is DECODE:
                least = (work - prompt_work).bytes_read / limits.read_bytes_per_s
                share, of = (
                    least / (timing.last_seconds - timing.first_seconds),
                    "memory bandwidth, on the active weights",
                )
            elif workload is PREFILL:
                least = max(
                    work.bytes_read / limits.read_bytes_per_s, work.float_ops / limits.float_ops_per_s
                )
                share, of = least / timing.last_seconds, "the roofline"
            else:
                share, of = (
                    rate / PUBLISHED_TOKENS_PER_SECOND,
                    f"TensorRT-LLM's published {PUBLISHED_TOKENS_PER_SECOND:,} on an H100",
                )
            cells.print_row(f"{name}: {workload.describe()}", f"{rate:,.0f}", f"{share:.0%}", of)
    finally:
        driver.engine.shutdown()
