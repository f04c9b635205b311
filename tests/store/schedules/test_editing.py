"""What a service needs to let its tenants edit schedules."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from oarlock import App, InvalidJob
from tests.support.helpers import advance_clock, drain


def test_a_rule_is_previewed_and_described_with_no_database(tmp_path):
    schedules = App(f"sqlite:///{tmp_path}/none.db").schedules
    times = schedules.preview(
        "0 9 * * 1-5", tz="Europe/Paris", count=2, after=datetime(2030, 3, 29, tzinfo=UTC)
    )
    assert [each.isoformat() for each in times] == ["2030-03-29T09:00:00+01:00", "2030-04-01T09:00:00+02:00"]
    assert "09:00" in schedules.describe("0 9 * * 1-5")
    with pytest.raises(InvalidJob, match="bad rule"):
        schedules.preview("61 * * * *")
    assert list(tmp_path.iterdir()) == []


def test_a_minimum_interval_holds_for_uneven_rules_and_later_edits(app):
    call, day = app.bind("report"), timedelta(days=1)
    with pytest.raises(InvalidJob, match="twice within 60 s"):
        app.schedules.create("r", "0,1 0 1 1 *", call, min_interval=3600)
    app.schedules.create("r", "0 9 * * *", call, tz="Europe/Paris", min_interval=day)
    with pytest.raises(InvalidJob, match="shortest interval allowed is 86,400 s"):
        app.schedules.update("r", "@every 5m")
    assert app.schedules.update("r", "@every 5m", min_interval=None).min_interval is None


def test_jitter_spreads_jobs_after_their_occurrences(app):
    schedule = app.schedules.create("r", "@every 1h", app.bind("report"), jitter=600, catch_up=86400)
    app.enqueue("report")
    advance_clock(app, 10 * 3600)
    drain(app)
    jobs = app.jobs.list(schedule=schedule.id)
    late = [job.run_at.timestamp() - job.meta["schedule"]["due_at"] for job in jobs]
    assert len(set(late)) == 10 == app.jobs.count() - 1
    assert all(0 <= each <= 600 for each in late)
    assert app.schedules.trigger("r").info().state == "ready"


def test_a_schedule_ends_and_its_end_can_be_moved(app):
    first = app.schedules.preview("@every 1h")[0]
    with pytest.raises(InvalidJob, match="before its end"):
        app.schedules.create("r", "@every 1h", app.bind("report"), until=first - timedelta(hours=1))
    made = app.schedules.create("r", "@every 1h", app.bind("report"), catch_up=86400)
    ending = app.schedules.update("r", until=made.next_at + timedelta(hours=2))
    assert (ending.next_at, ending.description) == (made.next_at, app.schedules.describe("@every 1h"))
    advance_clock(app, 10 * 3600)
    drain(app)
    assert (app.jobs.count(schedule=made.id), app.schedules.get("r").state) == (3, "finished")
    assert app.schedules.update("r", until=None).state == "active"
    assert app.schedules.update("r", until=made.next_at).state == "finished"


def test_edits_belong_to_the_callers_transaction(app, url):
    app.schedules.create("r", "@daily", app.bind("report"))
    for end in "rollback", "commit":
        with closing(connect(url)) as tx:
            if url.startswith("sqlite"):
                tx.execute("begin")
            app.schedules.update("r", "@hourly", tx=tx)
            app.schedules.pause("r", tx=tx)
            app.schedules.trigger("r", tx=tx)
            getattr(tx, end)()
        after = app.schedules.get("r")
        expected = ("@hourly", True, 1) if end == "commit" else ("@daily", False, 0)
        assert (after.rule, after.paused, app.jobs.count()) == expected


def connect(url):
    return (
        sqlite3.connect(url.removeprefix("sqlite:///")) if url.startswith("sqlite") else psycopg.connect(url)
    )
