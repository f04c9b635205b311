"""The results as an SVG: one panel for each measure that sets Oarlock beside a peer."""

import math
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.measures import format_figure
from benchmarks.results import Entry

COLUMNS = 2
OARLOCK_COLOUR, PEER_COLOUR = "#0b6e99", "#b4bcc4"

# Text stays text, and ids stay fixed, so that the file is small and its diffs are readable.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "oarlock", "font.size": 9}


def draw(entries: Mapping[str, Entry], path: Path) -> None:
    measures = [measure for entry in entries.values() for measure in entry["measures"]]
    measures = [measure for measure in measures if _has_peer(measure)] or measures
    rows = math.ceil(len(measures) / COLUMNS)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(5.5 * COLUMNS, 2.2 * rows), layout="constrained")
        for position, measure in enumerate(measures, start=1):
            _draw_panel(figure.add_subplot(rows, COLUMNS, position), measure)
        figure.savefig(path, metadata={"Date": None})


def _has_peer(measure: dict[str, Any]) -> bool:
    return {label.startswith("oarlock") for label in measure["medians"]} == {True, False}


def _draw_panel(axes: Axes, measure: dict[str, Any]) -> None:
    medians, lower_is_better = measure["medians"], measure["lower_is_better"]
    labels = sorted(medians, key=medians.get, reverse=lower_is_better)
    colours = [OARLOCK_COLOUR if label.startswith("oarlock") else PEER_COLOUR for label in labels]
    bars = axes.barh(labels, [medians[label] for label in labels], color=colours)
    axes.bar_label(bars, fmt=format_figure, padding=3)
    axes.set_title(textwrap.fill(measure["title"], 48), loc="left", fontsize=10, fontweight="bold")
    axes.set_xlabel(f"{measure['unit']}, {'lower' if lower_is_better else 'higher'} is better", loc="left")
    axes.set_xticks([])
    axes.margins(x=0.18)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
