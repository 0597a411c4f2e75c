"""Results as a bar chart: a panel for each workload and format, with its own scale from zero."""

import io
import statistics
from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Patch

from benchmarks.results import Speed
from benchmarks.summary import ENGINE_TITLES, Section, ratio_to_faster_peer
from benchmarks.table import rate_text

COLOURS = {
    "tailrace": "#0969da",
    "tailrace-int8-kv": "#6cb6ff",
    "llama.cpp": "#d4800f",
    "ik_llama.cpp": "#8250df",
    "openvino": "#8c959f",
}
NOTE = "Tokens per second; each panel has its own scale. × is Tailrace's median ratio to the fastest peer."
WIDTH_INCHES, HEADER_INCHES, ROW_INCHES = 11, 0.9, 0.8
# Text stays text, and the same results give the same file.
SVG_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "tailrace"}


def render_chart(sections: Sequence[Section]) -> str:
    svg = io.StringIO()
    with matplotlib.rc_context(SVG_SETTINGS):
        draw_chart(sections).savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def draw_chart(sections: Sequence[Section]) -> Figure:
    sections = [section for section in sections if section.speeds]
    heights = [HEADER_INCHES + ROW_INCHES * len(_formats(section)) for section in sections]
    figure = Figure(figsize=(WIDTH_INCHES, sum(heights) + 0.3), layout="constrained")
    figure.supxlabel(NOTE, fontsize=9)
    if sections:
        parts = figure.subfigures(len(sections), squeeze=False, height_ratios=heights)
        for part, section in zip(parts.flat, sections, strict=True):
            _draw_section(part, section)
    return figure


def _formats(section: Section) -> list[str]:
    return list(dict.fromkeys(speed.format for speed in section.speeds))


def _draw_section(figure: SubFigure, section: Section) -> None:
    formats, workloads = _formats(section), list(dict.fromkeys(speed.workload for speed in section.speeds))
    panels = figure.subplots(len(formats), len(workloads), squeeze=False)
    figure.suptitle(section.title, fontsize=11, fontweight="bold")
    keys = [Patch(color=COLOURS[engine], label=ENGINE_TITLES[engine]) for engine in section.engines]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False, fontsize=9)
    for panel in panels.flat:
        panel.set(xticks=[], yticks=[], ylim=(len(section.engines) - 0.5, -0.5), frame_on=False)
    for panel, workload in zip(panels[0], workloads, strict=True):
        panel.set_title(workload.describe(), loc="left", fontsize=9)
    for panel, format in zip(panels[:, 0], formats, strict=True):
        panel.set_ylabel(format.upper(), rotation=0, ha="right", va="center", fontsize=9)
    for speed in section.speeds:
        _draw_bars(panels[formats.index(speed.format), workloads.index(speed.workload)], speed, section)


def _draw_bars(panel: Axes, speed: Speed, section: Section) -> None:
    rates = {engine: statistics.median(rounds) for engine, rounds in speed.rounds.items()}
    for engine, rate in rates.items():
        label = rate_text(rate)
        if engine.startswith("tailrace") and (ratio := ratio_to_faster_peer(speed, engine)):
            label += f"  {ratio.median:.2f}×"
        bar = panel.barh(section.engines.index(engine), rate, color=COLOURS[engine])
        panel.bar_label(bar, [label], padding=3, fontsize=8)
    panel.set_xlim(0, 1.7 * max(rates.values()))  # Room for the labels.
