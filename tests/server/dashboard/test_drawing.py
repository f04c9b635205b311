"""Graphs, charts and the formatting of figures."""

import itertools
import random
from datetime import UTC, datetime

import pytest

from oarlock.server import formatting
from oarlock.server.dashboard import charts, workflow_layout
from oarlock.store.reports.rollups import Figures, Point


@pytest.mark.parametrize("seed", range(10))
def test_steps_never_overlap_and_follow_those_they_wait_for(seed):
    chance, names = random.Random(seed), [f"step {n}" for n in range(30)]
    after = {name: chance.sample(names[:n], min(n, chance.randrange(4))) for n, name in enumerate(names)}
    drawing = workflow_layout.lay_out(dict(reversed(after.items())))
    for name, (x, y) in drawing.corners.items():
        assert 0 <= x <= drawing.width - workflow_layout.WIDTH
        assert 0 <= y <= drawing.height - workflow_layout.HEIGHT + 0.01
        assert all(drawing.corners[earlier][0] + workflow_layout.WIDTH < x for earlier in after[name])
    for (x, y), (other_x, other_y) in itertools.combinations(drawing.corners.values(), 2):
        assert x != other_x or abs(y - other_y) > workflow_layout.HEIGHT


def test_a_chart_is_scaled_to_its_tallest_stack():
    at = datetime(2030, 1, 1, tzinfo=UTC)
    points = [
        Point(at, 60, Figures(completed=1)),
        Point(at, 60, Figures(completed=3200, failed=3, retried=3)),
    ]
    throughput, failures, _ = charts.draw("hour", points)
    assert (throughput.scale, failures.scale) == (["4k", "2k", "0"], ["6", "3", "0"])
    assert throughput.paths == ["M0.13 100.0v-1.5h0.74v1.5zM1.13 100.0v-80.0h0.74v80.0z"]
    assert failures.paths[1].startswith("M1.13 50.0v-50.0")


def test_spans_and_counts_round_without_surprises():
    spans = {0.012: "12 ms", 0.9999: "1 s", 9.96: "10 s", 59.7: "1 min", 3599.9: "1 h", 90_000: "1 d 1 h"}
    assert {seconds: formatting.span(seconds) for seconds in spans} == spans
    assert [formatting.compact(n) for n in (999, 1500, 999_400, 999_900)] == ["999", "1.5k", "999k", "1M"]
