"""A backend that computes nothing."""

import time
from collections import deque

from tailrace.backends.interface import BackendInfo, OpProfile, Step, StepCost, StepResult, Work


class InstantBackend:
    """Each step "runs" for `step_seconds`, after the one before it, while the host goes on."""

    info = BackendInfo(
        vocab_size=49152,
        max_seq_len=8192,
        max_num_tokens=8192,
        block_size=32,
        block_count=2**16,
        block_bytes=1,
        cost=StepCost(1e-6, 0, 0),
        summary="no model",
        device="cuda",
        steps_in_flight=2,
    )

    def __init__(self, step_seconds: float = 0) -> None:
        self._step_seconds = step_seconds
        self._results: deque[tuple[float, StepResult]] = deque()
        self.ends: list[tuple[float, int]] = [(0, 0)]
        """When each step ended, and how many tokens it gave."""

    def submit(self, step: Step) -> None:
        self.ends.append((max(self.ends[-1][0], time.perf_counter()) + self._step_seconds, len(step.sampled)))
        first = 1000 + len(self.ends) % 1000
        self._results.append((self.ends[-1][0], StepResult(list(range(first, first + len(step.sampled))))))

    def sample(self, masks: dict[int, bytes]) -> None:
        raise NotImplementedError("Its tokens follow no grammar.")

    def collect(self) -> StepResult:
        end, result = self._results.popleft()
        if (left := end - time.perf_counter()) > 0:
            time.sleep(left)
        return result

    def work(self) -> Work:
        return Work()

    def profile(self, step: Step) -> list[OpProfile]:
        return []

    def close(self) -> None:
        self._results.clear()
