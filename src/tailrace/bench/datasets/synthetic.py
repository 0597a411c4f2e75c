"""Rows of random tokens."""

import random
from collections.abc import Callable, Iterator

from tailrace.bench.datasets.rows import Row
from tailrace.text import Tokenizer

Lengths = Callable[[random.Random], int]


def normal_lengths(mean: float, deviation: float) -> Lengths:
    return lambda draws: max(1, round(draws.gauss(mean, deviation)))


def uniform_lengths(least: int, most: int) -> Lengths:
    return lambda draws: draws.randint(least, most)


def random_rows(
    tokenizer: Tokenizer, count: int, inputs: Lengths, outputs: Lengths, seed: int
) -> Iterator[Row]:
    """Special tokens are left out."""
    draws, pieces = random.Random(seed), tokenizer.pieces(skip_special_tokens=True)
    ids = [token for token in range(tokenizer.vocab_size) if pieces[token]]
    for number in range(count):
        yield Row(task_id=number, input_ids=draws.choices(ids, k=inputs(draws)), output_tokens=outputs(draws))
