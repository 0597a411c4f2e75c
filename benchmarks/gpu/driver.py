"""Runs a workload through the engine's loop, as the engine's own process does."""

import itertools
import queue
import time

from benchmarks.workers.protocol import Timing
from tailrace.backends.interface import Backend
from tailrace.config import LlmArgs
from tailrace.engine import Engine, SequenceRequest, StepReport


class Driver:
    def __init__(self, backend: Backend, args: LlmArgs) -> None:
        self._ids = itertools.count()
        self._ends: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._reports: list[tuple[float, int]] = []
        self.engine = Engine(backend, args, self.on_report, self._ends.put)

    def on_report(self, report: StepReport) -> None:
        if updates := report.updates:
            self._reports.append((time.perf_counter(), len(updates)))
            if updates[0].error:
                self._ends.put(RuntimeError(updates[0].error))
        if report.settled is not None:
            self._ends.put(None)

    def generate(self, prompts: list[list[int]], new_tokens: int) -> Timing:
        requests = [
            SequenceRequest(id=next(self._ids), prompt=each, max_tokens=new_tokens) for each in prompts
        ]
        self._reports, start = [], time.perf_counter()
        self.engine.submit(requests)
        if (error := self._ends.get()) is not None:
            raise error
        (first, first_tokens), (last, _) = self._reports[0], self._reports[-1]
        tokens = sum(count for _, count in self._reports)
        if tokens != len(prompts) * new_tokens:
            raise RuntimeError(f"Asked for {len(prompts)} x {new_tokens} tokens, got {tokens}")
        return Timing(first - start, first_tokens, last - start, tokens)
