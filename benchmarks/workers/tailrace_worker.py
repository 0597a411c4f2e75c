"""Tailrace, timed through its public API."""

import time
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tailrace
from benchmarks.workers.protocol import Timing, serve
from tailrace.backends import load_backend
from tailrace.backends.interface import Work
from tailrace.checkpoint import Checkpoint
from tailrace.config import LlmArgs
from tailrace.ops.interface import Batch


class Tailrace:
    def __init__(self, **options: Any) -> None:
        self._options = {**options, "skip_tokenizer_init": True, "speculative_config": None}

    @cached_property
    def _llm(self) -> tailrace.LLM:
        return tailrace.LLM(**self._options)

    def version(self) -> str:
        return tailrace.__version__

    def generate(self, prompts: list[list[int]], new_tokens: int) -> Timing:
        llm, params = self._llm, tailrace.SamplingParams(max_tokens=new_tokens, ignore_eos=True)
        start = time.perf_counter()
        if len(prompts) > 1:
            outputs = llm.generate(prompts, params, use_tqdm=False)
            seconds, tokens = time.perf_counter() - start, sum(each.outputs[0].length for each in outputs)
            return Timing(seconds, tokens, seconds, tokens)
        output = next(llm.generate_async(prompts[0], params, streaming=True))
        first = time.perf_counter() - start, output.outputs[0].length
        output.result()
        return Timing(*first, time.perf_counter() - start, output.outputs[0].length)

    def metered(self, prompts: list[list[int]], new_tokens: int) -> tuple[Timing, Work]:
        before = self._llm._service.work()
        return self.generate(prompts, new_tokens), self._llm._service.work() - before

    def step_bytes(self) -> int:
        return int(self.metered([[0]], 1)[1].bytes_read)

    def close(self) -> None:
        self._llm.shutdown()

    def logits(self, ids: list[int]) -> NDArray[np.float32]:
        """The public API gives only the top few, so this runs the backend's plans."""
        args = LlmArgs.parse({**self._options, "max_num_tokens": len(ids)})
        backend: Any = load_backend(Checkpoint.open(args.model), args)
        positions = np.arange(len(ids), dtype=np.int32)
        blocks = np.arange(-(-len(ids) // backend.info.block_size), dtype=np.int32)[None]
        batch = Batch(np.array(ids, np.int32), positions, np.zeros_like(positions), positions, blocks)
        hidden, head = backend.runner.forward.run_step(batch), backend.runner.logits
        tiles = (hidden[start : start + head.max_rows] for start in range(0, len(ids), head.max_rows))
        return np.concatenate([head.run_rows(tile).copy() for tile in tiles])


if __name__ == "__main__":
    serve(Tailrace)
