"""An outcome as rows of text, and as one HTML file with plots and no script."""

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import NamedTuple

from tailrace.bench.stress.checks import Outcome
from tailrace.bench.stress.own_load import Figures, Percentiles
from tailrace.bench.tables import printable

_WIDTH, _HEIGHT = 520, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 500, 34, 274
_MOST_TICKS = 5

ROUND_HEADERS = (
    *("Round", "Clients", "Tokens/s", "Answered", "Refused", "Left", "Errors"),
    *("Latency, ms", "First token, ms", "Later token, ms"),
)
TIMES_NOTE = "Times are the median / the 99th percentile."

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 70rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
table { border-collapse: collapse; width: 100%; margin-top: 1.5rem; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .6rem; border-bottom: 1px solid #8884; text-align: left; vertical-align: top }
th, td:not(:last-child) { white-space: nowrap }
.rounds :is(th, td):not(:first-child) { text-align: right }
.passed { color: #1f8a4c } .failed { color: #d6403a }
section { display: grid; grid-template-columns: repeat(auto-fit, minmax(22rem, 1fr)); gap: 2rem }
figure { margin: 1rem 0 0 } figcaption { font-weight: 600 }
svg { font-size: 12px; fill: currentColor } .grid { stroke: #8884 }
polyline { fill: none; stroke: currentColor; stroke-width: 2 }
.series0 { color: #2a78d6 } .series1 { color: #d97416 }
"""
_TIMES = {
    "latency_ms": "Whole request",
    "first_token_ms": "First token",
    "later_token_ms": "Each later token",
}


class Point(NamedTuple):
    x: float
    y: float
    label: str | None = None
    """None is a point of the line that has no mark."""


def line_chart(title: str, x_name: str, y_name: str, series: Mapping[str, Sequence[Point]]) -> str:
    """Both axes start at zero. Empty if there are no points."""
    if not (points := [point for line in series.values() for point in line]):
        return ""
    xs, ys = _ticks(max(each.x for each in points)), _ticks(max(each.y for each in points))

    def place(x: float, y: float) -> tuple[int, int]:
        return round(_LEFT + (_RIGHT - _LEFT) * x / xs[-1]), round(_BOTTOM - (_BOTTOM - _TOP) * y / ys[-1])

    parts = [_text((_LEFT + _RIGHT) // 2, _HEIGHT - 6, x_name), _text(4, 16, y_name, "start")]
    parts += [_text(place(tick, 0)[0], _BOTTOM + 18, f"{tick:,.10g}") for tick in xs]
    for tick in ys:
        y = place(0, tick)[1]
        parts += [
            f'<path class="grid" d="M{_LEFT} {y}H{_RIGHT}"/>',
            _text(_LEFT - 8, y + 4, f"{tick:,.10g}", "end"),
        ]
    for number, (name, line) in enumerate(series.items()):
        places = [place(each.x, each.y) for each in line]
        corners = " ".join(f"{x},{y}" for x, y in dict.fromkeys(places))
        parts += [f'<g class="series{number}"><polyline points="{corners}"/>']
        parts += [_text(_RIGHT - 100 * (len(series) - 1 - number), 16, name, "end")]
        for (x, y), point in zip(places, line, strict=True):
            if point.label is not None:
                parts += [f'<circle cx="{x}" cy="{y}" r="3"/>', _text(x - 6, y - 6, point.label, "end")]
        parts.append("</g>")
    frame = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}"'
    return f"<figure><figcaption>{escape(title)}</figcaption><svg {frame}>{''.join(parts)}</svg></figure>"


def _ticks(highest: float) -> list[float]:
    """Round numbers from zero, the last of them at or above `highest`."""
    highest = highest if highest > 0 else 1
    unit = 10.0 ** math.floor(math.log10(highest / _MOST_TICKS))
    step = next(unit * each for each in (1, 2, 5, 10, 20) if unit * each * _MOST_TICKS >= highest)
    return [step * count for count in range(math.ceil(highest / step) + 1)]


def _text(x: int, y: int, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def verdict(outcome: Outcome) -> str:
    if outcome.passed:
        return "Passed"
    return "Failed: " + ", ".join(name for name, check in outcome.checks.items() if check.result == "failed")


def round_rows(outcome: Outcome) -> list[list[str]]:
    return [
        _row(each, is_knee=each is not outcome.soak and each.concurrency == outcome.knee)
        for each in outcome.rounds
    ]


def _row(figures: Figures, *, is_knee: bool) -> list[str]:
    counts = figures.answered, figures.refused, figures.disconnected, sum(figures.errors.values())
    return [
        figures.name.partition(" ")[0] + " (knee)" * is_knee,
        str(figures.concurrency),
        f"{figures.tokens_per_second:,.1f}",
        *(f"{count:,}" for count in counts),
        *map(_times, (figures.latency_ms, figures.first_token_ms, figures.later_token_ms)),
    ]


def _times(ranks: Percentiles) -> str:
    digits = int(ranks is not None and ranks["p50"] < 100)
    return "-" if ranks is None else f"{ranks['p50']:,.{digits}f} / {ranks['p99']:,.{digits}f}"


def render(outcome: Outcome) -> str:
    model, mix = escape(printable(outcome.model)), outcome.mix
    checks = "".join(
        f'<tr><th>{name}</th><td class="{each.result}">{each.result}</td>{_cells("td", [each.detail])}</tr>'
        for name, each in outcome.checks.items()
    )
    rounds = "".join(f"<tr>{_cells('td', row)}</tr>" for row in round_rows(outcome))
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Stress test of {model}</title><style>{_STYLE}</style>
<h1>Stress test of {model}</h1>
<h2 class="{"passed" if outcome.passed else "failed"}">{verdict(outcome)}</h2>
<p>Tailrace {outcome.version}, with {"its own load" if outcome.load == "own" else "aiperf"} over
{", ".join(mix.protocols)}. Prompts of {mix.input_mean} ± {mix.input_stdev} tokens, and outputs of
{mix.output_mean} ± {mix.output_stdev}.</p>
<table>{checks}</table>
<table class="rounds"><tr>{_cells("th", ROUND_HEADERS)}</tr>{rounds}</table><p>{TIMES_NOTE}</p>
<section>{"".join(_charts(outcome))}</section></html>
"""


def _charts(outcome: Outcome) -> Iterable[str]:
    for field, title in _TIMES.items():
        levels = [(each, times) for each in outcome.sweep if (times := getattr(each, field))]
        series = {
            name: [
                Point(each.tokens_per_second, times[rank], str(each.concurrency)) for each, times in levels
            ]
            for name, rank in (("median", "p50"), ("99th percentile", "p99"))
        }
        yield line_chart(f"{title}, by the number of clients", "Output tokens/s", "ms", series)
    memory = [Point(each.seconds, each.memory_bytes / 1e6) for each in outcome.readings if each.memory_bytes]
    yield line_chart("The server's memory", "Seconds", "MB", {"resident": memory})
    pools = [each for each in outcome.readings if each.blocks_in_use is not None]
    blocks = {
        "in use": [Point(each.seconds, each.blocks_in_use or 0) for each in pools],
        "cached": [Point(each.seconds, each.blocks_cached or 0) for each in pools],
    }
    yield line_chart("The KV pool", "Seconds", "Blocks", blocks)


def _cells(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(printable(text))}</{tag}>" for text in texts)
