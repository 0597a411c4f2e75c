"""Writes the table and the chart beside a results file."""

import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.chart import render_chart
from benchmarks.results import Run
from benchmarks.summary import merge
from benchmarks.table import render_tables


def write_report(runs: Sequence[Run], results: Path) -> None:
    sections = merge(runs)
    tables, table_path, chart_path = render_tables(sections), *map(results.with_suffix, (".md", ".svg"))
    results.parent.mkdir(parents=True, exist_ok=True)
    table_path.write_text(tables, encoding="utf-8")
    chart_path.write_text(render_chart(sections), encoding="utf-8")
    print(tables)
    print(f"Wrote {table_path} and {chart_path}", file=sys.stderr)
