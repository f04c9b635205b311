"""The shipped alert rules, evaluated by Prometheus's own tool."""

import json
import re
import subprocess

import pytest

from oarlock import App
from oarlock.telemetry.prometheus import Exporter
from tests.support import tools

pytestmark = pytest.mark.tools

RULES = tools.ROOT / "examples" / "prometheus" / "alerts.yml"

QUIET = {
    'oarlock_jobs{state="ready"}': "0x120",
    'oarlock_jobs{state="failed"}': "7x120",
    'oarlock_jobs_capped{state="ready"}': "0x120",
    "oarlock_oldest_ready_job_age_seconds{}": "0x120",
    "oarlock_queue_workers{}": "2x120",
    "oarlock_queue_paused{}": "0x120",
    "oarlock_job_duration_seconds_count{}": "5x120",
    "oarlock_vacuum_horizon_age_seconds{}": "0x120",
    "oarlock_database_up{}": "1x120",
}
READY, AGE = 'oarlock_jobs{state="ready"}', "oarlock_oldest_ready_job_age_seconds{}"
NO_WORKER = {"oarlock_queue_workers{}": "0x120"}
CASES = {
    "all is well, with old dead letters": ({}, None),
    "a growing queue": ({READY: "0+100x120"}, "OarlockQueueGrowing"),
    "a shrinking queue": ({READY: "90000-100x120"}, None),
    "a count at its cap": (
        {READY: "2000000x120", 'oarlock_jobs_capped{state="ready"}': "1x120"},
        "OarlockQueueGrowing",
    ),
    "an old job": ({READY: "1x120", AGE: "0+60x120"}, "OarlockJobTooOld"),
    "a new dead letter": ({'oarlock_jobs{state="failed"}': "7x100 8x20"}, "OarlockDeadLetters"),
    "a new queue's dead letter": ({'oarlock_jobs{state="failed"}': "_x100 1x20"}, "OarlockDeadLetters"),
    "no worker": (NO_WORKER | {READY: "1x120", AGE: "30x120"}, "OarlockNoLiveWorker"),
    "no worker for a later job": (
        NO_WORKER | {'oarlock_jobs{state="scheduled"}': "1x120"},
        "OarlockNoLiveWorker",
    ),
    "copies in a dead-letter queue": (NO_WORKER | {READY: "1x120"}, None),
    "no worker and no job": (NO_WORKER, None),
    "HTTP workers": (
        NO_WORKER | {READY: "1x120", AGE: "30x120", "oarlock_job_duration_seconds_count{}": "0+9x120"},
        None,
    ),
    "a pause": (NO_WORKER | {READY: "0+100x120", AGE: "0+60x120", "oarlock_queue_paused{}": "1x120"}, None),
    "a held snapshot": ({"oarlock_vacuum_horizon_age_seconds{}": "0+60x120"}, "OarlockVacuumHeldBack"),
    "an outage": ({"oarlock_database_up{}": "1x100 0x20"}, "OarlockNotReporting"),
}


@pytest.fixture(scope="module")
def promtool():
    return tools.promtool()


def case(name, changes, alert):
    inputs = [
        {"series": series.replace("{", f'{{queue="q",instance="{instance}",'), "values": values}
        for series, values in (QUIET | changes).items()
        for instance in ("server", "worker")
    ]
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "115m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    return {"name": name, "interval": "1m", "input_series": inputs, "promql_expr_test": [firing]}


def test_each_alert_fires_once_when_it_should_and_not_otherwise(promtool, tmp_path):
    assert {alert for _, alert in CASES.values()} - {None} == set(
        re.findall(r"alert: (\w+)", RULES.read_text())
    )
    tests = {"rule_files": [str(RULES)], "tests": [case(name, *rest) for name, rest in CASES.items()]}
    (tmp_path / "tests.yml").write_text(json.dumps(tests))
    tools.run(promtool, "check", "rules", RULES)
    tools.run(promtool, "test", "rules", tmp_path / "tests.yml")


def test_the_rules_use_metrics_that_exist_and_pass_the_linter(promtool, postgres_url):
    app = App(postgres_url)
    app.enqueue("task")
    text = Exporter(app._database).render().decode()
    app.close()
    used = set(re.findall(r"(?<!:)\boarlock_\w+", RULES.read_text()))
    assert used - set(re.findall(r"^\w+", text, re.MULTILINE)) == set()
    linted = subprocess.run([promtool, "check", "metrics"], input=text, capture_output=True, text=True)
    assert linted.returncode == 0, linted.stderr
