"""docs/performance.md says what the benchmark's results say."""

import json
from pathlib import Path

from benchmarks import document

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "performance.md").read_text()
RESULTS = json.loads((ROOT / "benchmarks" / "results.json").read_text())


def block(name, **scenarios):
    entries = {scenario: {"measures": measures} for scenario, measures in scenarios.items()}
    return document.rewrite(f"<!-- figures: {name} -->\nold\n<!-- end -->\n", entries).splitlines()[1:-1]


def measure(title, medians, lower=False):
    return {
        "title": title,
        "unit": "ms" if lower else "jobs/s",
        "medians": medians,
        "lower_is_better": lower,
        "note": "",
    }


def test_the_page_has_the_figures_of_the_results():
    assert document.rewrite(PAGE, RESULTS) == PAGE, "run: make bench ARGS=--publish"


def test_all_figures_are_from_one_machine():
    assert len({json.dumps(entry["machine"]) for entry in RESULTS.values()}) == 1


def test_a_peer_is_shown_at_its_best_and_oarlock_with_its_defaults():
    drain = measure(
        "Drain", {"oarlock": 200, "oarlock, def tasks": 900, "celery": 100, "celery, prefork": 300}
    )
    assert block("comparison throughput", drain=[drain])[2:] == [
        "| Oarlock | PostgreSQL | 200 |",
        "| Celery | Redis | **300** |",
    ]


def test_a_peer_that_is_clearly_ahead_is_named():
    drain = measure("Drain", {"oarlock": 200, "celery": 210, "bullmq": 300, "taskiq": 100})
    delay = measure("p50", {"oarlock": 3, "celery": 2, "bullmq": 1, "taskiq": 9}, lower=True)
    assert block("peers_ahead", drain=[drain], latency=[delay]) == [
        "- **Drain:** BullMQ (300), against Oarlock's 200 jobs/s.",
        "- **Start delay, median:** BullMQ (1) and Celery (2), against Oarlock's 3 ms.",
    ]
