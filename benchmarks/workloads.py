"""What each cell of the table runs, and how its tokens per second are counted."""

import random
from collections.abc import Iterator, Sequence
from typing import Literal, Self, TypeVar

import msgspec

from benchmarks.workers.protocol import Timing

# Below these ids are special tokens and single bytes.
FIRST_ORDINARY_TOKEN = 300

Item = TypeVar("Item")


class Workload(msgspec.Struct, frozen=True):
    requests: int
    prompt_tokens: int
    new_tokens: int
    counted: Literal["prompt", "steps", "output"]
    """Prompt or output tokens over the whole time; or the tokens after the first, over the time after it."""

    def shrunk(self, factor: int) -> Self:
        new_tokens = max(self.new_tokens // factor, min(self.new_tokens, 4))
        return type(self)(self.requests, max(self.prompt_tokens // factor, 2), new_tokens, self.counted)

    def fresh_prompts(self, vocab_size: int) -> list[list[int]]:
        return [random_prompt(self.prompt_tokens, vocab_size) for _ in range(self.requests)]

    def tokens_per_second(self, timing: Timing) -> float:
        if self.counted == "steps":
            return (timing.last_tokens - timing.first_tokens) / (timing.last_seconds - timing.first_seconds)
        tokens = self.requests * self.prompt_tokens if self.counted == "prompt" else timing.last_tokens
        return tokens / timing.last_seconds

    def describe(self) -> str:
        if self.counted == "prompt":
            return f"Prefill, {self.prompt_tokens:,} tokens"
        if self.counted == "steps":
            return f"Decode at {self.prompt_tokens:,} tokens"
        return f"Batch of {self.requests}, {self.prompt_tokens} in, {self.new_tokens} out"


# The first new token comes from the prompt's last row, so 65 of them take 64 decode steps.
CELLS = {
    "prefill": Workload(1, 512, 1, "prompt"),
    "decode": Workload(1, 16, 65, "steps"),
    "batch": Workload(16, 128, 64, "output"),
    "long": Workload(1, 4096, 65, "steps"),
    "long_prefill": Workload(1, 8000, 1, "prompt"),
}


def random_prompt(length: int, vocab_size: int) -> list[int]:
    return random.choices(range(FIRST_ORDINARY_TOKEN, vocab_size), k=length)


def rotations(items: Sequence[Item], rounds: int) -> Iterator[list[Item]]:
    """The order for each round, so that none is always first."""
    for index in range(rounds):
        shift = index % len(items)
        yield [*items[shift:], *items[:shift]]
