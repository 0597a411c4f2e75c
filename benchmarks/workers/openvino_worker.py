"""OpenVINO GenAI's continuous batching, stepped by hand so that each token's time is known."""

import itertools
import time
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai
from numpy.typing import NDArray

from benchmarks.workers.protocol import Timing, serve


class OpenVino:
    def __init__(self, model: str, threads: int, **properties: Any) -> None:
        self._folder = Path(model)
        self._properties = {"INFERENCE_NUM_THREADS": threads, **properties}
        self._request_ids = itertools.count()

    @cached_property
    def _pipeline(self) -> genai.ContinuousBatchingPipeline:
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size = 2  # GB, fixed, so that it never grows in a timed span.
        scheduler.enable_prefix_caching = True
        scheduler.max_num_batched_tokens = 512
        return genai.ContinuousBatchingPipeline(self._folder, scheduler, "CPU", self._properties)

    def version(self) -> str:
        return f"GenAI {genai.__version__.partition('-')[0]}"

    def generate(self, prompts: list[list[int]], new_tokens: int) -> Timing:
        pipeline, config = self._pipeline, genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
        tensors = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        start = time.perf_counter()
        requests = [pipeline.add_request(next(self._request_ids), tensor, config) for tensor in tensors]
        while pipeline.has_non_finished_requests() and not requests[0].can_read():
            pipeline.step()
        first_seconds, first_tokens = time.perf_counter() - start, _take_tokens(requests)
        while pipeline.has_non_finished_requests():
            pipeline.step()
        last_seconds = time.perf_counter() - start
        return Timing(first_seconds, first_tokens, last_seconds, first_tokens + _take_tokens(requests))

    def logits(self, ids: list[int]) -> NDArray[np.float32]:
        """The pipeline gives no logits, so this runs the same file on the plain runtime."""
        model = openvino.Core().compile_model(self._folder / "openvino_model.xml", "CPU", self._properties)
        inputs = {
            "input_ids": np.array([ids], np.int64),
            "attention_mask": np.ones((1, len(ids)), np.int64),
            "position_ids": np.arange(len(ids))[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        return np.asarray(model.create_infer_request().infer(inputs)["logits"][0], np.float32)


def _take_tokens(requests: list[Any]) -> int:
    """How many tokens have come since the last call."""
    count = 0
    for request in requests:
        while request.can_read():
            count += sum(len(output.generated_ids) for output in request.read().values())
    return count


if __name__ == "__main__":
    serve(OpenVino)
