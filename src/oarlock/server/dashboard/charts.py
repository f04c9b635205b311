"""Bar charts of the rollups, as shapes for a template to draw."""

import math
from collections.abc import Callable
from typing import NamedTuple

from oarlock.server.formatting import compact, number, span
from oarlock.store.reports.rollups import Figures, Period, Point

# A chart is this high, and one unit wide for each slot. The browser stretches it.
HEIGHT = 100
BAR_WIDTH = 0.74
# The least height of a bar, so that one job is visible beside thousands.
LEAST_HEIGHT = 1.5

_TIMES = {"hour": ("1 h ago", "30 min"), "day": ("24 h ago", "12 h"), "week": ("7 d ago", "3½ d")}
_ROUND_SECONDS = [
    0.01,
    0.02,
    0.05,
    0.1,
    0.2,
    0.5,
    1,
    2,
    4,
    10,
    20,
    40,
    120,
    240,
    600,
    1200,
    2400,
    7200,
    14400,
]


class Series(NamedTuple):
    tone: str
    label: str
    # The figure for the whole period.
    summary: str
    values: list[float]


class Chart(NamedTuple):
    title: str
    # What the height of a bar means. The series' summaries are for the whole period.
    unit: str
    series: list[Series]
    # For each series, an SVG path.
    paths: list[str]
    # Each slot's tooltip.
    tips: list[str]
    # The labels of the axes, from the top and from the left.
    scale: list[str]
    times: list[str]


def draw(period: Period, points: list[Point]) -> list[Chart]:
    total = Figures()
    for point in points:
        total.add(point.figures)

    def counted(outcome: str) -> Series:
        values = [getattr(point.figures, outcome) for point in points]
        return Series(outcome, outcome, number(sum(values)), values)

    def chart(
        title: str,
        unit: str,
        series: list[Series],
        round_up: Callable[[float], float],
        say: Callable[[float], str],
    ) -> Chart:
        stacks = list(zip(*(each.values for each in series), strict=True))
        top = round_up(max(map(sum, stacks)))
        tips = [
            f"{point.at:%a %H:%M} UTC: "
            + ", ".join(f"{say(n)} {each.label}" for each, n in zip(series, stack, strict=True))
            for point, stack in zip(points, stacks, strict=True)
        ]
        return Chart(
            f"{title} in the last {period}",
            unit,
            series,
            _paths(stacks, top),
            tips,
            [say(top), say(top / 2), "0"],
            [*_TIMES[period], "now"],
        )

    mean = span(total.delay_mean or 0)
    delays = Series("delay", "on average", mean, [point.figures.delay_mean or 0 for point in points])
    slot = span(points[0].seconds).removeprefix("1 ")
    return [
        chart("Throughput", f"jobs per {slot}", [counted("completed")], _round_count, compact),
        chart(
            "Failures", f"attempts per {slot}", [counted("failed"), counted("retried")], _round_count, compact
        ),
        chart("Start delay", f"average per {slot}", [delays], _round_seconds, span),
    ]


def _paths(stacks: list[tuple[float, ...]], top: float) -> list[str]:
    paths = [""] * len(stacks[0])
    for slot, stack in enumerate(stacks):
        base = float(HEIGHT)
        for layer, value in enumerate(stack):
            if value:
                height = max(HEIGHT * value / top, LEAST_HEIGHT)
                paths[layer] += (
                    f"M{slot + (1 - BAR_WIDTH) / 2:.2f} {base:.1f}v-{height:.1f}h{BAR_WIDTH}v{height:.1f}z"
                )
                base -= height
    return paths


def _round_count(most: float) -> float:
    """The top of a count's axis: a round number, and even, so that the middle label is whole."""
    size = 10 ** math.floor(math.log10(max(most, 1)))
    return float(
        next(step * size for step in (1, 2, 3, 4, 6, 8, 10) if step * size >= most and step * size % 2 == 0)
    )


def _round_seconds(most: float) -> float:
    return next((step for step in _ROUND_SECONDS if step >= most), 43200 * math.ceil(most / 43200))
