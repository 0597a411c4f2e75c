"""A throughput or latency run: read the dataset, warm up, measure, report."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import msgspec
import uvloop

from tailrace.bench import report
from tailrace.bench.datasets import Row, read_rows
from tailrace.bench.errors import RequestFailedError
from tailrace.bench.load import Result, Send, generate_load
from tailrace.bench.options import Load, Run
from tailrace.bench.output_files import check_outputs, write_json, write_json_lines
from tailrace.bench.tables import MOST_ERRORS_SHOWN, printable, progress, run_tables, show
from tailrace.bench.targets import Target

logger = logging.getLogger(__name__)

INTERRUPTED = 130


def benchmark(run: Run, open_target: Callable[[], Target]) -> int:
    """Returns the exit code. All that can be checked without the target is checked before it is opened."""
    outputs = ("report_json", "output_json", "request_json", "iteration_log")
    check_outputs({f"--{name}": getattr(run, name) for name in outputs}, {"--dataset": run.dataset})
    rows = read_rows(run.dataset, run.num_requests)
    with closing(open_target()) as target:
        results, interrupted = uvloop.run(_drive(target, rows, run))
    if not results:
        return INTERRUPTED
    results.sort(key=lambda result: result.index)
    _name_failed_rows(rows, results)
    sections = _report(run, target, rows, results, interrupted)
    try:
        sections |= target.compare_with_limits()
    except KeyboardInterrupt:
        interrupted = True
    try:
        _save(run, target, rows, results, sections)
    finally:
        show(run_tables(sections))
    return INTERRUPTED if interrupted else int(bool(sections["errors"]))


async def _drive(target: Target, rows: Sequence[Row], run: Run) -> tuple[list[Result], bool]:
    """The requests that ended, and whether Ctrl-C came first."""
    requests = [target.prepare(row) for row in rows]
    results: list[Result] = []
    try:
        async with target.connected():
            await _warm_up(target.prepare_warm_up(rows, run.warmup), run.load)
            with target.measuring():
                await _send_all("Requests", requests, run.load, results)
    except asyncio.CancelledError:
        return results, True
    return results, False


async def _warm_up(requests: Sequence[Send], load: Load) -> None:
    if not requests:
        return
    results: list[Result] = []
    await _send_all("Warm-up", requests, Load(concurrency=load.concurrency), results)
    if all(result.reply is None for result in results):
        raise RequestFailedError(f"Every warm-up request failed. {printable(str(results[0].error))}")


async def _send_all(title: str, requests: Sequence[Send], load: Load, results: list[Result]) -> None:
    with progress(title, len(requests)) as advance:

        def on_result(result: Result) -> None:
            results.append(result)
            advance()

        await generate_load(requests, load, on_result)


def _name_failed_rows(rows: Sequence[Row], results: Sequence[Result]) -> None:
    """The first row that met each error."""
    places: dict[str, str] = {}
    for result in results:
        if result.error is not None:
            places.setdefault(result.error, rows[result.index].place)
    for error, place in list(places.items())[:MOST_ERRORS_SHOWN]:
        logger.warning("%s", printable(f"{place}: {error}"))


def _report(
    run: Run, target: Target, rows: Sequence[Row], results: Sequence[Result], interrupted: bool
) -> dict[str, Any]:
    sections = target.describe() | report.summarize(results, streaming=run.times_tokens)
    answered = [(rows[result.index], result.reply) for result in results if result.reply is not None]
    sections["world_info"]["issue_rate"] = report.issue_rate(results)
    sections["request_info"]["num_short_requests"] = sum(
        reply.output_tokens < row.output_tokens for row, reply in answered
    )
    sections["load"] = msgspec.structs.asdict(run.load) | {
        "streaming": run.streaming,
        "warmup": run.warmup,
        "interrupted": interrupted,
    }
    sections["dataset"] = {
        "dataset_path": None if run.dataset is None else printable(str(run.dataset)),
        "num_requests": len(rows),
        **report.dataset_lengths([(reply.input_tokens, row.output_tokens) for row, reply in answered]),
    }
    return sections


def _save(
    run: Run, target: Target, rows: Sequence[Row], results: Sequence[Result], sections: dict[str, Any]
) -> None:
    if run.report_json:
        write_json(run.report_json, sections)
    if run.output_json:
        write_json(run.output_json, {each.index: each.reply and each.reply.text for each in results})
    if run.request_json:
        origin = min(result.start for result in results)
        records = [
            {
                "task_id": rows[each.index].task_id,
                **report.request_record(each, origin, streaming=run.times_tokens),
            }
            for each in results
        ]
        write_json(run.request_json, records)
    if run.iteration_log:
        write_json_lines(run.iteration_log, target.iterations)
