"""Laying a workflow's steps out in columns, so that every edge runs from left to right."""

from collections.abc import Mapping, Sequence
from graphlib import TopologicalSorter
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

WIDTH, HEIGHT = 168, 54
COLUMN_GAP, ROW_GAP = 48, 18
# A larger graph would be no help to read.
MAX_STEPS = 200
MAX_EDGES = 1000

# A step, or the place where the edges from a step pass through a later column.
_Place = tuple[str, int]


class Drawing(NamedTuple):
    width: int
    height: float
    # The top left corner of each step.
    corners: dict[str, tuple[int, float]]
    # SVG paths.
    edges: list[str]


def lay_out(after: Mapping[str, Sequence[str]]) -> Drawing | None:
    if not 0 < len(after) <= MAX_STEPS or sum(map(len, after.values())) > MAX_EDGES:
        return None
    depth: dict[str, int] = {}
    for name in TopologicalSorter(after).static_order():
        depth[name] = max((depth[earlier] + 1 for earlier in after[name]), default=0)

    # An edge that skips columns gets a place in each, so that it runs between steps and not behind them.
    columns: list[dict[_Place, set[_Place]]] = [{} for _ in range(max(depth.values()) + 1)]
    for name in after:
        columns[depth[name]][name, depth[name]] = {(earlier, depth[name] - 1) for earlier in after[name]}
        for earlier in after[name]:
            for column in range(depth[earlier] + 1, depth[name]):
                columns[column][earlier, column] = {(earlier, column - 1)}

    middles: dict[_Place, float] = {}
    for places in columns:
        wanted = {
            place: fmean([middles[each] for each in sources] or [0]) for place, sources in places.items()
        }
        middles |= _spread(wanted, {place: HEIGHT if depth[place[0]] == place[1] else 0 for place in places})
    top = min(middles.values()) - HEIGHT / 2
    middles = {place: round(middle - top, 1) for place, middle in middles.items()}

    edges = [
        _edge(_left(column), middles[source], middles[place], passes=depth[place[0]] != column)
        for column, places in enumerate(columns)
        for place, sources in places.items()
        for source in sorted(sources)
    ]
    corners = {name: (_left(column), middles[name, column] - HEIGHT / 2) for name, column in depth.items()}
    return Drawing(_left(len(columns)) - COLUMN_GAP, max(middles.values()) + HEIGHT / 2, corners, edges)


def _spread(wanted: dict[_Place, float], heights: dict[_Place, int]) -> dict[_Place, float]:
    """Move a column's places apart so that none overlap, keeping their mean position as `wanted`."""
    order, placed = sorted(wanted, key=wanted.__getitem__), dict(wanted)
    for above, below in pairwise(order):
        placed[below] = max(placed[below], placed[above] + (heights[above] + heights[below]) / 2 + ROW_GAP)
    drift = fmean(placed[place] - wanted[place] for place in order)
    return {place: middle - drift for place, middle in placed.items()}


def _left(column: int) -> int:
    return column * (WIDTH + COLUMN_GAP)


def _edge(end_x: int, start_y: float, end_y: float, *, passes: bool) -> str:
    bend = end_x - COLUMN_GAP // 2 - 3
    curve = f"M{end_x - COLUMN_GAP} {start_y}C{bend} {start_y} {bend} {end_y} {end_x - 7} {end_y}"
    return curve + (f"H{end_x + WIDTH}" if passes else "h6m-4 -3.5l4 3.5l-4 3.5")
