"""The autodeploy backend beside transformers' `generate` and our native target, in bfloat16 on the CPU."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from tailrace import LLM, SamplingParams, host

Run = Callable[[list[list[int]], int], object]


def with_tailrace(llm: LLM, prompts: list[list[int]], tokens: int) -> object:
    return llm.generate(prompts, SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False), False)


def with_transformers(model: str) -> Run:
    import torch
    from transformers import AutoModelForCausalLM

    module = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)

    def run(prompts: list[list[int]], tokens: int) -> object:
        torch.set_num_threads(host.default_threads()[0])
        ids = torch.tensor(prompts)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        return module.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)

    return run


def seconds(run: Run, streams: int, prompt: int, tokens: int, seed: int) -> float:
    prompts = np.random.default_rng(seed).integers(1000, 20000, (streams, prompt)).tolist()
    time.sleep(0.3)  # Another engine's threads may still be spinning.
    began = time.perf_counter()
    run(prompts, tokens)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    runs: dict[str, Run] = {
        backend: partial(
            with_tailrace,
            LLM(args.model, backend=backend, dtype="bfloat16", device="cpu", speculative_config=None),
        )
        for backend in ("autodeploy", "native")
    }
    runs["transformers"] = with_transformers(args.model)
    for run in runs.values():
        seconds(run, 1, 4, 2, 0)
    # The shortest prompt leaves out prefill, where transformers' bfloat16 is at its slowest.
    for streams, prompt, tokens in (1, 1, 64), (16, 1, 64), (16, 128, 64):
        names = list(runs)[: 3 if streams == 1 else 2]
        rates = [
            {name: streams * tokens / seconds(runs[name], streams, prompt, tokens, turn) for name in names}
            for turn in range(args.rounds)
        ]
        print(f"{streams} streams, {prompt} tokens in and {tokens} out")
        for name in names:
            ratios = [each["autodeploy"] / each[name] for each in rates]
            print(
                f"  {name:13} {statistics.median(each[name] for each in rates):6.1f} tokens/s; autodeploy is "
                f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            )


if __name__ == "__main__":
    main()
