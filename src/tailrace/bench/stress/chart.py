"""A line chart as SVG, styled by the page that holds it."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

_WIDTH, _HEIGHT = 520, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 500, 34, 274
_MOST_TICKS = 5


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
