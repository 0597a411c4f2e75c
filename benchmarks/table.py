"""Results as Markdown."""

import statistics
from collections.abc import Iterable, Sequence

from benchmarks.engines import OURS, PEERS
from benchmarks.models import FORMATS
from benchmarks.results import Speed
from benchmarks.summary import (
    ENGINE_TITLES,
    Section,
    ratio_to_faster_peer,
    share_of_limit,
    share_of_read_loop,
)

OPENVINO_NOTE = (
    "OpenVINO runs formats of its own: fp16 in the BF16 rows, per-channel int8 in the Q8_0 rows, "
    "and symmetric int4 in groups of 32, with int8 embeddings, in the Q4_0 rows."
)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    """The columns after the first `labels` are aligned right."""
    rule = ["---"] * labels + ["---:"] * (len(header) - labels)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def rate_text(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"


def render_tables(sections: Sequence[Section]) -> str:
    blocks = []
    for section in sections:
        blocks.append(f"### {section.title}")
        if section.speeds:
            blocks += [_speed_table(section), _speed_note(section)]
        if section.accuracies:
            blocks.append(_accuracy_table(section))
        blocks.append(_versions(section))
    if any("openvino" in run.versions for section in sections for run in section.runs):
        blocks.append(OPENVINO_NOTE)
    return "\n\n".join(blocks) + "\n"


def _speed_table(section: Section) -> str:
    rows = [_speed_columns(section, speed) for speed in section.speeds]
    header = [title for title in rows[0] if any(row[title] for row in rows)]
    return markdown_table(header, ([row[title] for title in header] for row in rows), labels=2)


def _speed_columns(section: Section, speed: Speed) -> dict[str, str]:
    columns = {"Format": speed.format.upper(), "Tokens/s": speed.workload.describe()}
    for engine in OURS + PEERS:
        rates = speed.rounds.get(engine)
        columns[ENGINE_TITLES[engine]] = rate_text(statistics.median(rates)) if rates else ""
    for engine, suffix in zip(OURS, ("", ", 8-bit KV"), strict=True):
        ratio, share = ratio_to_faster_peer(speed, engine), share_of_limit(speed, engine, section.limits)
        columns[f"To the fastest peer{suffix}"] = ratio.text(unit="×") if ratio else ""
        columns[f"Of the limit{suffix}"] = f"{share:.0%}" if share else ""
    share = share_of_read_loop(speed)
    return columns | {"Of a read loop": f"{share:.0%}" if share else ""}


def _speed_note(section: Section) -> str:
    counts = sorted({min(map(len, speed.rounds.values())) for speed in section.speeds})
    note = f"Medians of interleaved rounds ({' or '.join(map(str, counts))} a cell), with the ratio's range."
    if limits := section.limits:
        note += (
            f" The machine's best readings: {limits.read_bytes_per_s / 1e9:.1f} GB/s,"
            f" {limits.float_ops_per_s / 1e9:.0f} G float ops/s,"
            f" {limits.int8_ops_per_s / 1e9:.0f} G int8 ops/s."
        )
    return note


def _accuracy_table(section: Section) -> str:
    """A row for each text length, as only equal texts compare."""
    found = {(each.format, each.tokens, each.engine): each for each in section.accuracies}
    engines = [engine for engine in OURS + PEERS if any(key[2] == engine for key in found)]
    compared = [engine for engine in OURS if engine in engines and "llama.cpp" in engines]
    rows = []
    for format, tokens in sorted({key[:2] for key in found}, key=lambda key: (FORMATS.index(key[0]), key[1])):
        row = {engine: found[key] for engine in engines if (key := (format, tokens, engine)) in found}
        values = [f"{row[e].mean_kl:.3g} ± {row[e].standard_error:.2g}" if e in row else "" for e in engines]
        peer = row.get("llama.cpp")
        ratios = [f"{row[e].mean_kl / peer.mean_kl:#.3g}×" if peer and e in row else "" for e in compared]
        rows.append([format.upper(), f"{tokens:,} tokens", *values, *ratios])
    header = ["Format", "Mean KL from fp32, nats", *(ENGINE_TITLES[engine] for engine in engines)]
    return markdown_table(header + [f"{ENGINE_TITLES[e]} / llama.cpp" for e in compared], rows, labels=2)


def _versions(section: Section) -> str:
    versions = {
        f"Tailrace {version} at {run.commit} on {run.tailrace_weights} files"
        if engine in OURS
        else f"{ENGINE_TITLES[engine]} {version}": None
        for run in section.runs
        for engine, version in run.versions.items()
    }
    dates = dict.fromkeys(run.date[:10] for run in section.runs)
    return f"{'; '.join(versions)}. Measured {', '.join(dates)}."
