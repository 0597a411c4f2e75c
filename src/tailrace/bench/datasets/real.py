"""Rows of real text, from a local file or a Hugging Face dataset."""

import importlib
import logging
import os
import random
import reprlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from tailrace.bench.datasets.records import Record, csv_records, json_records, text_records
from tailrace.bench.datasets.rows import Lengths, Row, warn_if_few
from tailrace.bench.errors import DatasetError
from tailrace.errors import InvalidRequestError
from tailrace.text import Tokenizer

logger = logging.getLogger(__name__)

_JSON, _CSV, _TEXT = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv"), (".txt",)


class Source(msgspec.Struct, kw_only=True, frozen=True):
    name: str
    config_name: str | None = None
    split: str | None = None
    input_key: str = "text"
    prompt_key: str | None = None
    prompt: str | None = None
    """Goes before each input, as the field `prompt_key` would."""
    output_key: str | None = None


def real_rows(
    tokenizer: Tokenizer,
    source: Source,
    *,
    count: int | None,
    max_input_len: int | None,
    outputs: Lengths | None,
    seed: int,
) -> list[Row]:
    """Without `outputs`, a row asks for as many tokens as the field `output_key` has."""
    draws, empty, long = random.Random(seed), 0, 0
    rows: list[Row] = []
    for record in _records(source):
        text = _text(record, source.input_key)
        prefix = _text(record, source.prompt_key) if source.prompt_key else source.prompt
        prompt = f"{prefix} {text}" if prefix else text
        answer = _text(record, source.output_key) if source.output_key else ""
        try:
            ids, answer_ids = tokenizer.encode(prompt), tokenizer.encode(answer, add_special_tokens=False)
        except InvalidRequestError as error:
            raise DatasetError(f"{record.place}: {error}") from None
        if not prompt.strip() or not (outputs or answer_ids):
            empty += 1
        elif max_input_len is not None and len(ids) > max_input_len:
            long += 1
        else:
            length = outputs(draws) if outputs else len(answer_ids)
            rows.append(Row(task_id=len(rows), prompt=prompt, input_ids=ids, output_tokens=length))
            if len(rows) == count:
                break
    left_out = f"{empty} with an empty input or output, and {long} over --max-input-len"
    if not rows:
        raise DatasetError(f"{source.name} has no usable rows: {left_out}.")
    if empty or long:
        logger.warning("Rows left out: %s", left_out)
    warn_if_few(len(rows), count)
    return rows


def _text(record: Record, key: str) -> str:
    if key not in record.fields:
        keys = ", ".join(map(repr, list(record.fields)[:20]))
        raise DatasetError(f"{record.place}: there is no field {key!r}. The row has: {keys}.")
    value = record.fields[key]
    if isinstance(value, bool) or not isinstance(value, str | int | float | None):
        raise DatasetError(f"{record.place}: {key!r} must be text, not {reprlib.repr(value)}.")
    return "" if value is None else str(value)


def _records(source: Source) -> Iterator[Record]:
    path, key = Path(source.name).expanduser(), source.input_key
    suffix = path.suffix.lower()
    if suffix not in _JSON + _CSV + _TEXT:
        if os.path.isfile(path):
            raise DatasetError(f"{path}: a local dataset must end in {', '.join(_JSON + _CSV + _TEXT)}.")
        return _hub_records(source)
    if source.config_name is not None or source.split not in (None, "train"):
        flag = "--dataset-split" if source.config_name is None else "--dataset-config-name"
        raise DatasetError(f"{flag} is for hub datasets, and {path} is a file.")
    if suffix in _JSON:
        return json_records(path)
    return csv_records(path, key) if suffix in _CSV else text_records(path, key)


def _hub_records(source: Source) -> Iterator[Record]:
    # Both are read on import. The second stops the package from reporting each download.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    try:
        datasets = importlib.import_module("datasets")
    except ImportError:
        raise DatasetError(
            f"{source.name} is not a local JSON, CSV or text file, and reading it from the hub needs "
            "the datasets package: pip install 'tailrace[datasets]'."
        ) from None
    if source.split is None:
        raise DatasetError("A hub dataset needs --dataset-split, such as train or test.")
    try:
        rows = datasets.load_dataset(source.name, source.config_name, split=source.split, streaming=True)
        for number, fields in enumerate(rows, start=1):
            yield Record(f"{source.name}, row {number}", fields)
    except Exception as error:  # Its errors have no common base.
        raise DatasetError(f"Cannot read the dataset {source.name}: {error}") from None
