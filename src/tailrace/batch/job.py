"""A batch from its input file to its last result."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from tailrace.batch.fingerprint import files_key
from tailrace.batch.options import BatchArgs
from tailrace.batch.results import Reply, Results, open_results
from tailrace.batch.rows import Row, read_rows
from tailrace.bench.terminal import progress
from tailrace.config import ModelSpec
from tailrace.errors import CheckpointError, ConfigError

logger = logging.getLogger(__name__)


def run_job(args: BatchArgs, input_path: Path, output_path: Path) -> None:
    spec = args.spec()
    if args.ray:
        from tailrace.ray_cluster import require_ray

        require_ray("pyarrow", [spec])
    rows = read_rows(input_path)
    _refuse_other_model(spec, rows)
    with open_results(output_path, input_path, rows, spec) as results:
        if done := len(rows) - len(results.open_rows):
            logger.info("Resuming: %s has %d of %d rows", output_path, done, len(rows))
        if requests := [row for row in results.open_rows.values() if row.fault is None]:
            (_answer_on_ray if args.ray else _answer_here)(args, requests, results)
        elif results.earlier_files_key:  # Or another model's results would pass for a finished job.
            with suppress(CheckpointError):  # Nothing is left to answer, so the model need not be here.
                results.use_files(files_key(spec.args))
        # Last, so that a job whose model does not load leaves nothing that would bind the file to it.
        for row in list(results.open_rows.values()):
            assert row.fault is not None
            results.add_fault(row)
    level = logging.WARNING if results.errors else logging.INFO
    logger.log(level, "%s has all %d rows; errors among them: %d", output_path, len(rows), results.errors)


def _refuse_other_model(spec: ModelSpec, rows: Sequence[Row]) -> None:
    """Otherwise every row would get its 404, and the results would bind the file to this name."""
    names = None, "", spec.short_name, *spec.names
    asked = [row.model for row in rows if row.fault is None]
    if not any(each in names for each in asked):
        raise ConfigError(
            f"The rows ask for the model {asked[0]!r:.200}, and this one is called {spec.name!r}. "
            "To answer them with it, give their name to --served_model_name."
        )


def _answer_here(args: BatchArgs, rows: Sequence[Row], results: Results) -> None:
    from tailrace.batch.answering import Answerer

    results.use_files(files_key(args))
    with closing(Answerer(args.spec())) as answerer, _recording(results, len(rows)) as record:
        asyncio.run(answerer.answer_all(rows, record))


def _answer_on_ray(args: BatchArgs, rows: Sequence[Row], results: Results) -> None:
    from tailrace.batch.on_ray import plan_on_ray, replies_of

    outcomes = plan_on_ray(args.spec(), args.num_replicas, rows, results.earlier_files_key)
    with _recording(results, len(rows)) as record:
        for reply in replies_of(outcomes, results.use_files):
            record(reply)


@contextmanager
def _recording(results: Results, count: int) -> Iterator[Callable[[Reply], None]]:
    with progress("Requests", count) as advance:

        def record(reply: Reply) -> None:
            results.add_reply(reply)
            advance()

        yield record
