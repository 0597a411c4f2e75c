"""An outcome as one HTML file, with no script and nothing to fetch."""

from collections.abc import Iterable
from html import escape

from tailrace.bench.stress.chart import Point, line_chart
from tailrace.bench.stress.outcome import Outcome
from tailrace.bench.stress.summary import ROUND_HEADERS, TIMES_NOTE, round_rows, verdict
from tailrace.bench.terminal import printable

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
