"""The results as SVG charts: Oarlock beside its peers, and the realistic workloads beside the plain one."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.document import COMPARISONS, SYSTEMS, Entries, workload_rates
from benchmarks.measures import format_figure

COLUMNS = 2
COLOURS = {"Oarlock": "#0b6e99", "PostgreSQL": "#b4bcc4", "Redis": "#e0a58c"}
CHARTED = [*COMPARISONS["throughput"][:3], COMPARISONS["response"][0]]

# Text stays text, and ids stay fixed, so that the file is small and its diffs are readable.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "oarlock", "font.size": 9}


class Panel(NamedTuple):
    title: str
    caption: str
    # The label, length and colour of each, from the top down.
    bars: list[tuple[str, float, str]]


def draw(entries: Entries, folder: Path) -> None:
    legend = {name if name == "Oarlock" else f"A peer on {name}": colour for name, colour in COLOURS.items()}
    _save(_peers(entries), folder / "peers.svg", legend)
    _save(_workloads(entries), folder / "workloads.svg", {})


def _peers(entries: Entries) -> list[Panel]:
    panels = []
    for column in CHARTED:
        if figures := column.by_system(entries):
            measure = column.measure(entries)
            lower = measure["lower_is_better"]
            bars = []
            for name in sorted(figures, key=figures.get, reverse=not lower):
                spelling, store = SYSTEMS[name]
                bars.append((spelling, figures[name], COLOURS.get(spelling) or COLOURS[store]))
            panels.append(
                Panel(column.heading, f"{measure['unit']}, {'lower' if lower else 'higher'} is better", bars)
            )
    return panels


def _workloads(entries: Entries) -> list[Panel]:
    return [
        Panel(f"Drain on {database}", "jobs/s", [(*each, COLOURS["Oarlock"]) for each in rates.items()])
        for database, rates in workload_rates(entries).items()
    ]


def _save(panels: Sequence[Panel], path: Path, legend: dict[str, str]) -> None:
    if not panels:
        path.unlink(missing_ok=True)
        return
    rows = math.ceil(len(panels) / COLUMNS)
    height = 0.8 + 0.22 * max(len(panel.bars) for panel in panels)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(5.2 * COLUMNS, height * rows + 0.3), layout="constrained")
        for position, panel in enumerate(panels, start=1):
            _draw_panel(figure.add_subplot(rows, COLUMNS, position), panel)
        if legend:
            patches = [Patch(color=colour, label=label) for label, colour in legend.items()]
            figure.legend(handles=patches, loc="outside lower center", ncols=len(patches), frameon=False)
        figure.savefig(path, metadata={"Date": None})


def _draw_panel(axes: Axes, panel: Panel) -> None:
    labels, lengths, colours = zip(*reversed(panel.bars), strict=True)
    axes.bar_label(axes.barh(labels, lengths, color=colours), fmt=format_figure, padding=3)
    axes.set_title(panel.title, loc="left", fontsize=10, fontweight="bold")
    axes.set_xlabel(panel.caption, loc="left")
    axes.set_xticks([])
    axes.margins(x=0.18, y=0.02)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
