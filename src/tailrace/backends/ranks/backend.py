"""The engine's side of the ranks. It imports no torch."""

import os
import threading
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from tailrace.backends.interface import Backend, BackendInfo, Step, StepResult, Work
from tailrace.backends.ranks.crew import Crew
from tailrace.backends.ranks.needs import require_packages
from tailrace.checkpoint import Checkpoint
from tailrace.config import LlmArgs
from tailrace.errors import EngineError
from tailrace.host import format_bytes


class RankedBackend(Backend):
    """Every rank gets every step and all of its logits, so each draws the same tokens by itself."""

    def __init__(self, checkpoint: Checkpoint, args: LlmArgs) -> None:
        require_packages(args)
        if args.orchestrator_type is None:
            checkpoint.tensors()  # Downloads them once, with one progress bar.
        if os.path.exists(args.model):  # A rank may have another working directory.
            args = replace(args, model=os.path.abspath(args.model))
        if args.orchestrator_type == "ray" and args.device == "cpu":  # It computes on what it has reserved.
            args = replace(args, threads=args.threads or 1)
        self._crew = _start(args)
        self._asking = threading.Lock()  # `work` comes from other threads than the engine's.
        try:
            loaded = self._crew.ask(("load", args))
        except BaseException:
            self.close()
            raise
        self.weight_bytes: list[int] = [each.weight_bytes for each in loaded]
        """By rank."""
        first: BackendInfo = loaded[0].info
        self.info = replace(
            first,
            adaptable={},
            drafts_cheaply=False,
            summary=(
                f"{args.layout} as {self._crew.kind} over {loaded[0].transport}, with "
                f"{format_bytes(sum(self.weight_bytes))} of weights and one KV pool between them. "
                f"The first: {first.summary}"
            ),
        )

    def submit(self, step: Step) -> None:
        with self._asking:
            self._crew.tell(("submit", step))

    def sample(self, masks: dict[int, bytes]) -> None:
        with self._asking:
            self._crew.tell(("sample", masks))

    def collect(self) -> StepResult:
        results: list[StepResult] = self._ask("collect")
        # A rank that went on from another token would spoil every later sum, with no other sign.
        if any(each.tokens != results[0].tokens for each in results[1:]):
            raise EngineError("The ranks drew different tokens from one step.")
        return results[0]

    def work(self) -> Work:
        return sum(self._ask("work"), Work())

    def watch(self, on_death: Callable[[EngineError], None]) -> None:
        self._crew.watch(on_death)

    def close(self) -> None:
        self._crew.close()

    def _ask(self, name: str) -> list[Any]:
        with self._asking:
            return self._crew.ask((name,))


def _start(args: LlmArgs) -> Crew:
    if args.orchestrator_type == "ray":
        from tailrace.backends.ranks.actors import Actors

        return Actors(args)
    from tailrace.backends.ranks.processes import Processes

    return Processes(args.world_size)
