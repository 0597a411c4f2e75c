"""A batch from its input file to its last result."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from tailrace.batch.options import BatchArgs
from tailrace.batch.results import Reply, open_results
from tailrace.batch.rows import Row, read_rows
from tailrace.bench.terminal import progress

logger = logging.getLogger(__name__)


def run_job(args: BatchArgs, input_path: Path, output_path: Path) -> None:
    spec = args.spec()
    if args.ray:
        from tailrace.ray_cluster import require_ray

        require_ray("pyarrow", [spec])
    rows = read_rows(input_path)
    with open_results(output_path, input_path, rows, spec) as results:
        if done := len(rows) - len(results.open_rows):
            logger.info("Resuming: %s has %d of %d rows", output_path, done, len(rows))
        if requests := [row for row in results.open_rows.values() if row.fault is None]:
            with progress("Requests", len(requests)) as advance:

                def on_reply(reply: Reply) -> None:
                    results.add_reply(reply)
                    advance()

                _answer(args, requests, on_reply)
        # Last, so that a job whose model does not load leaves nothing that would bind the file to it.
        for row in list(results.open_rows.values()):
            assert row.fault is not None
            results.add_fault(row)
    level = logging.WARNING if results.errors else logging.INFO
    logger.log(level, "%s has all %d rows; errors among them: %d", output_path, len(rows), results.errors)


def _answer(args: BatchArgs, rows: Sequence[Row], on_reply: Callable[[Reply], None]) -> None:
    if args.ray:
        from tailrace.batch.on_ray import answer_on_ray

        answer_on_ray(args.spec(), args.num_replicas, rows, on_reply)
        return
    from tailrace.batch.answering import Answerer

    with closing(Answerer(args.spec())) as answerer:
        asyncio.run(answerer.answer_all(rows, on_reply))
