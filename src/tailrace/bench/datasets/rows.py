"""The rows of a benchmark's dataset, one request each, and rows of random tokens."""

import itertools
import logging
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from tailrace.bench.datasets.records import Record, json_records
from tailrace.bench.errors import DatasetError
from tailrace.errors import InvalidRequestError
from tailrace.text import Tokenizer
from tailrace.types import MAX_COUNT, checked_integer, checked_text, checked_token_ids

logger = logging.getLogger(__name__)

_UNSUPPORTED_FIELDS = ("lora_request", "media_paths", "turns")

Lengths = Callable[[random.Random], int]


class Row(msgspec.Struct, kw_only=True, frozen=True, omit_defaults=True):
    """Has `input_ids`, `prompt` or both. The ids win."""

    task_id: int
    prompt: str | None = None
    input_ids: list[int] | None = None
    output_tokens: int
    place: str = ""
    """Where it was read from, for errors."""


def read_rows(path: Path | None, most: int | None = None) -> list[Row]:
    """None is standard input."""
    if path is None and (sys.stdin is None or sys.stdin.isatty()):
        raise DatasetError("Give --dataset, or pipe one in. `prepare-dataset` makes one.")
    records = itertools.islice(json_records(path or Path("/dev/stdin")), most)
    rows = [_row(record, number) for number, record in enumerate(records)]
    if not rows:
        raise DatasetError(f"{path} has no rows." if path else "Give --dataset: standard input has no rows.")
    warn_if_few(len(rows), most)
    return rows


def warn_if_few(count: int, wanted: int | None) -> None:
    if wanted is not None and count < wanted:
        logger.warning("The dataset has only %d of the %d requests asked for", count, wanted)


def _row(record: Record, number: int) -> Row:
    fields = {name: value for name, value in record.fields.items() if value is not None}
    ids_name = "logits" if "logits" in fields and "input_ids" not in fields else "input_ids"
    try:
        for name in filter(fields.get, _UNSUPPORTED_FIELDS):
            raise InvalidRequestError(f"'{name}' is not supported.")
        if "output_tokens" not in fields:
            raise InvalidRequestError("the row has no 'output_tokens'.")
        row = Row(
            task_id=checked_integer("task_id", fields.get("task_id", number), -(2**63), 2**63 - 1),
            prompt=checked_text("prompt", fields.get("prompt", "")) or None,
            input_ids=checked_token_ids(ids_name, fields.get(ids_name, [])) or None,
            output_tokens=checked_integer("output_tokens", fields["output_tokens"], 1, MAX_COUNT),
            place=record.place,
        )
    except InvalidRequestError as error:
        raise DatasetError(f"{record.place}: {error}") from None
    if row.prompt is None and row.input_ids is None:
        raise DatasetError(f"{record.place}: the row needs 'input_ids' or a 'prompt' that is not empty.")
    return row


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
