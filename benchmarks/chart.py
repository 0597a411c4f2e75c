"""Results as an SVG bar chart: a panel for each cell and format, with its own scale from zero."""

import statistics
from collections.abc import Iterator, Sequence
from xml.sax.saxutils import escape

from benchmarks.results import Speed
from benchmarks.summary import ENGINE_TITLES, Section, ratio_to_faster_peer
from benchmarks.table import rate_text

COLOURS = {
    "tailrace": "#0969da",
    "tailrace-int8-kv": "#6cb6ff",
    "llama.cpp": "#d4800f",
    "openvino": "#8c959f",
}
# On a GPU of its own, since an image cannot know the colour of the page.
CARD, BORDER, INK, FAINT_INK = "#ffffff", "#d0d7de", "#1f2328", "#59636e"
MARGIN, LABEL_WIDTH, PANEL_WIDTH, BAR_LENGTH, BAR_PITCH, ROW_GAP = 20, 70, 200, 100, 16, 16
MINIMUM_WIDTH = 720


def render_chart(sections: Sequence[Section]) -> str:
    shapes: list[str] = []
    width, top = MINIMUM_WIDTH, MARGIN
    for section in (section for section in sections if section.speeds):
        columns = list(dict.fromkeys(speed.workload for speed in section.speeds))
        rows = list(dict.fromkeys(speed.format for speed in section.speeds))
        row_height = BAR_PITCH * len(section.engines) + ROW_GAP
        left = MARGIN + LABEL_WIDTH
        shapes += [_text(MARGIN, top + 14, section.title, size=15, bold=True), *_legend(section, top + 38)]
        for column, workload in enumerate(columns):
            shapes.append(_text(left + column * PANEL_WIDTH, top + 66, workload.describe(), bold=True))
        top += 76
        for row, format in enumerate(rows):
            shapes.append(_text(MARGIN, top + row * row_height + 11, format.upper(), bold=True))
        for speed in section.speeds:
            x = left + columns.index(speed.workload) * PANEL_WIDTH
            shapes += _panel(speed, section.engines, x, top + rows.index(speed.format) * row_height)
        top += len(rows) * row_height
        width = max(width, left + len(columns) * PANEL_WIDTH + MARGIN, 2 * MARGIN + 9 * len(section.title))
    note = "Tokens per second; each panel has its own scale. × is Tailrace's median ratio to the faster peer."
    height = top + 10 + MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="Helvetica, Arial, sans-serif" role="img">',
            "<title>Tokens per second by engine</title>",
            f'<rect x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="8" '
            f'fill="{CARD}" stroke="{BORDER}"/>',
            *shapes,
            _text(MARGIN, top + 10, note, colour=FAINT_INK),
            "</svg>\n",
        ]
    )


def _legend(section: Section, baseline: int) -> Iterator[str]:
    x = MARGIN
    for engine in section.engines:
        yield _bar(x, baseline - 10, 12, engine)
        yield _text(x + 17, baseline, ENGINE_TITLES[engine])
        x += 40 + 7 * len(ENGINE_TITLES[engine])


def _panel(speed: Speed, engines: list[str], x: int, top: int) -> Iterator[str]:
    rates = {engine: statistics.median(rounds) for engine, rounds in speed.rounds.items()}
    for engine, rate in rates.items():
        y, length = top + engines.index(engine) * BAR_PITCH, BAR_LENGTH * rate / max(rates.values())
        yield _bar(x, y, length, engine)
        yield _text(x + length + 5, y + 10, rate_text(rate), colour=FAINT_INK)
        if engine.startswith("tailrace") and (ratio := ratio_to_faster_peer(speed, engine)):
            yield _text(x + BAR_LENGTH + 42, y + 10, f"{ratio.median:.2f}×", bold=True)


def _bar(x: float, y: float, length: float, engine: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{length:.1f}" height="12" rx="2" fill="{COLOURS[engine]}"/>'


def _text(x: float, y: float, text: str, *, size: int = 12, bold: bool = False, colour: str = INK) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x:.1f}" y="{y}" font-size="{size}" fill="{colour}"{weight}>{escape(text)}</text>'
