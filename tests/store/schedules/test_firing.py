"""Stored schedules, fired by hand on the test clock."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import psycopg
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import oarlock
from oarlock import App, InvalidJob, Limit, Retry, ScheduleExists, ScheduleNotFound, Workflow
from oarlock.model.recurrence.definition import MAX_CATCH_UP
from oarlock.store.schedules import firing
from oarlock.worker.scheduler import Scheduler
from tests.model.clock_changes import CHANGES, expected_times, rules
from tests.store.schedules.support import HOUR, START, filed, fire, set_clock
from tests.support.helpers import drain, eventually, sql


@pytest.fixture
def tick(app):
    app.migrate()
    set_clock(app, START + 60)
    return app.bind("tick")


def hours(app, name=None):
    return [((due - START) / HOUR, catch_up) for due, catch_up in filed(app, name)]


def test_an_occurrence_is_filed_once_and_not_early(app, tick):
    created = app.schedules.create("hourly", "@hourly", tick)
    assert (created.state, created.next_at.timestamp()) == ("active", START + HOUR)
    for moment, expected in [(HOUR - 1, []), (HOUR, [(1, False)]), (HOUR + 1, [(1, False)])]:
        set_clock(app, START + moment)
        fire(app)
        assert hours(app) == expected
    [job], schedule = app.jobs.list(), app.schedules.get(created.id)
    assert (job.run_at, job.state) == (created.next_at, "ready")
    assert (schedule.last_job_id, schedule.last_due_at) == (job.id, created.next_at)
    assert schedule.next_at.timestamp() == START + 2 * HOUR


@pytest.mark.parametrize(
    ("catch_up", "expected"),
    [("none", []), ("latest", [5]), (timedelta(hours=3), [3, 4, 5]), (86400, [1, 2, 3, 4, 5])],
)
def test_missed_occurrences_follow_the_policy(app, tick, catch_up, expected):
    app.schedules.create("hourly", "@hourly", tick, catch_up=catch_up)
    set_clock(app, START + 5.5 * HOUR)
    fire(app)
    set_clock(app, START + 6 * HOUR + 1)
    fire(app)
    assert hours(app) == [*((hour, True) for hour in expected), (6, False)]


def test_two_weeks_down_floods_nothing(app, tick, monkeypatch):
    monkeypatch.setattr(firing, "BATCH_JOBS", 300)  # so that the catch-up takes several transactions
    for name, catch_up in [("none", "none"), ("latest", "latest"), ("all", timedelta(days=30))]:
        app.schedules.create(name, "*/5 * * * * *", tick, catch_up=catch_up)
    end = START + 14 * 86400
    set_clock(app, end + 2)
    fire(app)
    assert filed(app, "none") == []
    assert filed(app, "latest") == [(end, True)]
    assert filed(app, "all") == [(end - 5 * n, True) for n in reversed(range(MAX_CATCH_UP))]


def test_a_slow_but_present_process_misses_nothing(app, tick):
    app.schedules.create("often", 1, tick, catch_up="none")
    scheduler = Scheduler(app._database)
    for second in range(60, 81, 4):
        set_clock(app, START + second)
        scheduler._look()
    scheduler.turn()
    assert filed(app) == [(START + second, False) for second in range(61, 81)]


def test_editing_and_resuming_invent_no_runs(app, tick):
    app.schedules.create("edited", "@yearly", tick, catch_up=86400)
    app.schedules.create("paused", "@hourly", tick, catch_up=86400)
    app.schedules.pause("paused")
    set_clock(app, START + 5.5 * HOUR)
    fire(app)
    paused = app.schedules.get("paused")
    assert (paused.state, paused.next_at.timestamp()) == ("paused", START + 6 * HOUR)
    app.schedules.update("edited", "@hourly")
    app.schedules.resume("paused")
    fire(app)
    assert filed(app) == []
    set_clock(app, START + 6 * HOUR)
    fire(app)
    assert hours(app, "edited") == hours(app, "paused") == [(6, False)]


def test_a_new_job_or_a_needless_resume_keeps_what_is_due(app, tick):
    app.schedules.create("hourly", "@hourly", tick, tz="Asia/Tokyo", overlap="skip")
    set_clock(app, START + 1.5 * HOUR)
    updated = app.schedules.update("hourly", call=app.bind("tock", {"n": 1}))
    assert (updated.rule, updated.tz, updated.overlap) == ("@hourly", "Asia/Tokyo", "skip")
    app.schedules.resume("hourly")
    fire(app)
    assert [(job.task, job.args) for job in app.jobs.list()] == [("tock", {"n": 1})]


def test_a_clock_set_back_repeats_nothing(app, tick):
    app.schedules.create("hourly", "@hourly", tick)
    set_clock(app, START + HOUR)
    fire(app)
    set_clock(app, START + HOUR - 30)
    app.schedules.update("hourly", "0 * * * *")
    set_clock(app, START + HOUR)
    fire(app)
    assert hours(app) == [(1, False)]


def test_overlap_skips_until_the_last_job_ends(app, tick):
    app.schedules.create("hourly", "@hourly", tick, overlap="skip")
    for hour in (1, 2, 3, 4):
        set_clock(app, START + hour * HOUR)
        if hour == 4:
            app.jobs.cancel(task="tick")
        fire(app)
    assert hours(app) == [(1, False), (4, False)]
    assert app.schedules.get("hourly").skipped == 2


def test_a_rule_that_ends_leaves_a_finished_schedule(app, tick):
    rule = "DTSTART:20310101T010000Z\nRRULE:FREQ=HOURLY;COUNT=2"
    app.schedules.create("twice", rule, tick, catch_up=86400)
    set_clock(app, START + 9 * HOUR)
    fire(app)
    assert hours(app) == [(1, True), (2, True)]
    assert app.schedules.get("twice").state == "finished"
    with pytest.raises(InvalidJob, match="never fires again"):
        app.schedules.create("late", rule, tick)


def test_the_job_carries_its_options_and_knows_its_occurrence(app, tick):
    @app.task(priority=3, retry=Retry(attempts=2), timeout=50, limits=[Limit("line", ordered=True)])
    def report(fmt: str) -> list:
        run = oarlock.current().schedule
        return run and [fmt, run.id, run.name, run.due_at.isoformat(), run.catch_up]

    call = report.using(queue="reports", labels=["a"], idempotency_key="k").bind("pdf")
    schedule = app.schedules.create("r", "@hourly", call, tenant="acme", catch_up=86400)
    set_clock(app, START + 2.5 * HOUR)
    plain = report.enqueue("csv")
    drain(app)
    jobs = app.jobs.list(tenant="acme")[::-1]
    assert [job.result for job in jobs] == [
        ["pdf", schedule.id, "r", f"2031-01-01T0{hour}:00:00+00:00", True] for hour in (1, 2)
    ]
    job = jobs[0]
    assert (job.queue, job.priority, job.retry.attempts, job.timeout) == ("reports", 3, 2, 50)
    assert job.labels == ["a"]
    assert plain.result() is None


def test_a_workflow_starts_from_a_schedule(app, tick):
    @app.task
    def double(n: int) -> int:
        return 2 * n

    flow = Workflow("doubling")
    flow.add("second", double.bind(2), after=[flow.add("first", double.bind(1))])
    app.schedules.create("flow", "@hourly", flow, tenant="acme", overlap="skip")
    for hour in (1, 2):
        set_clock(app, START + hour * HOUR)
        fire(app)
    drain(app)
    schedule = app.schedules.get("flow", tenant="acme")
    assert app.job(schedule.last_job_id).result == {"first": 2, "second": 4}
    assert schedule.skipped == 1
    assert [job.tenant for job in app.jobs.list(task=double.name)] == ["acme", "acme"]


def test_a_key_and_a_delay_apply_to_each_job(app, tick):
    app.schedules.create("keyed", "@hourly", app.bind("tick", key="k", delay=600), catch_up=86400)
    set_clock(app, START + 3.5 * HOUR)
    fire(app)
    [job] = app.jobs.list()
    assert (job.state, job.run_at.timestamp()) == ("scheduled", START + 3.5 * HOUR + 600)


def test_trigger_files_a_job_and_leaves_the_schedule_as_it_was(app, tick):
    app.schedules.create("hourly", "@hourly", tick)
    before = app.schedules.pause("hourly")
    job = app.schedules.trigger("hourly")
    after = app.schedules.get("hourly")
    assert filed(app) == [(START + 60, False)]
    assert (after.state, after.next_at, after.last_job_id) == ("paused", before.next_at, job.id)


def test_tenants_have_their_own_names(app, tick):
    mine = app.schedules.create("daily", "@daily", tick, tenant="a")
    theirs = app.schedules.create("daily", "@daily", app.bind("tick", tenant="b"))
    with pytest.raises(ScheduleExists, match="'daily' of tenant 'a'"):
        app.schedules.create("daily", "@hourly", tick, tenant="a")
    for act in ("get", "update", "pause", "resume", "trigger", "delete"):
        for schedule, tenant in [("daily", None), (theirs.id, "a"), (theirs.id, "")]:
            with pytest.raises(ScheduleNotFound):
                getattr(app.schedules, act)(schedule, tenant=tenant)
    assert app.schedules.list(tenant="a") == [mine]
    assert app.job(app.schedules.trigger("daily", tenant="a").id).tenant == "a"
    app.schedules.delete("daily", tenant="a")
    assert app.schedules.list() == [theirs]


def test_paging(app, tick):
    ids = []
    for n in range(5):
        set_clock(app, START + n)
        ids.append(app.schedules.create(f"s{n}", "@daily", tick).id)

    def page(**options):
        return [ids.index(schedule.id) for schedule in app.schedules.list(**options)]

    middle = datetime.fromtimestamp(START + 2, UTC)
    assert page(limit=2) == [4, 3]
    assert page(limit=2, before=ids[3]) == page(limit=2, offset=2) == [2, 1]
    assert page(oldest_first=True, after=ids[2]) == [3, 4]
    assert (page(created_after=middle), page(created_before=middle)) == ([4, 3, 2], [1, 0])
    assert app.schedules.count(created_after=middle) == 3


async def test_async_twins(app, tick):
    schedules = app.schedules
    created = await schedules.acreate("s", timedelta(minutes=90), tick)
    assert created.rule == "@every 1h30m"
    assert (await schedules.aupdate("s", "@daily")).rule == "@daily"
    assert (await schedules.apause("s")).paused
    assert not (await schedules.aresume("s")).paused
    assert (await schedules.atrigger("s")).id == (await schedules.aget("s")).last_job_id
    assert [each.id for each in await schedules.alist()] == [created.id]
    await schedules.adelete("s")
    assert await schedules.acount() == 0


def test_a_schedule_made_in_a_transaction_exists_only_if_it_commits(app, tick, url):
    on_sqlite = url.startswith("sqlite")
    with closing(sqlite3.connect(app._database.path) if on_sqlite else psycopg.connect(url)) as connection:
        app.schedules.create("undone", "@daily", tick, tx=connection)
        connection.rollback()
        app.schedules.create("kept", "@daily", tick, tx=connection)
        with pytest.raises(ScheduleExists):
            app.schedules.create("kept", "@daily", tick, tx=connection)
        connection.commit()
        app.schedules.delete("kept", tx=connection)
        connection.rollback()
    assert [schedule.name for schedule in app.schedules.list()] == ["kept"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": ""}, "name must be"),
        ({"rule": 0.5}, "whole number of seconds"),
        ({"rule": None}, "rule that is not text"),
        ({"tz": "europe/paris"}, "did you mean 'Europe/Paris'"),
        ({"catch_up": "all"}, "'none', 'latest', seconds or a timedelta"),
        ({"overlap": True}, "overlap must be"),
        ({"queue": "q"}, "unknown schedule option 'queue'"),
        ({"call": print}, "a task, a workflow"),
        ({"call": App().bind("t", run_at=datetime.now(UTC))}, "fixed time"),
        ({"call": App().bind("t", tenant="a"), "tenant": "b"}, "for tenant 'a'"),
    ],
)
def test_bad_definitions_are_refused_before_any_sql(tmp_path, changes, message):
    app = App(tmp_path / "never.db")
    for define in (app.schedule, app.schedules.create):
        with pytest.raises(InvalidJob, match=message):
            define(**{"name": "s", "rule": "@daily", "call": app.bind("t")} | changes)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [("tz", "Mars/Olympus", "unknown time zone"), ("rule", "x", "bad rule"), ("spec", "{", "truncated")],
)
def test_a_schedule_gone_bad_is_flagged_and_stops_nothing(app, tick, caplog, column, value, message):
    for name in ("bad", "good"):
        app.schedules.create(name, "@hourly", tick)
    [(original,)] = sql(app, f"select {column} from {{schedule}} where name = 'bad'")
    damage = f"update {{schedule}} set {column} = :value where name = 'bad'"
    sql(app, damage, value=value)
    for hour in (1, 2):
        set_clock(app, START + hour * HOUR)
        fire(app)
    assert (hours(app, "good"), hours(app, "bad")) == ([(1, False), (2, False)], [])
    good, bad = app.schedules.list()
    assert (good.state, bad.state) == ("active", "broken")
    assert message in bad.error
    assert caplog.text.count("'bad' is broken") == 1

    sql(app, damage, value=original)
    set_clock(app, START + 2.5 * HOUR)
    fire(app)
    assert (hours(app, "bad"), app.schedules.get("bad").state) == ([(2, True)], "active")


def test_a_job_that_the_database_refuses_stops_no_other(app, tick):
    for name in ("good", "bad", "fine"):
        app.schedules.create(name, "@hourly", tick)
    app.schedules.update("bad", call=app.bind("refused"))
    sql(app, "create unique index one_only on {job} (task) where task = 'refused'")
    first = app.enqueue("refused")
    set_clock(app, START + HOUR)
    fire(app)
    app.jobs.delete(ids=[first.id])
    assert hours(app) == [(1, False), (1, False)]
    assert app.schedules.get("bad").state == "broken"
    assert app.schedules.update("bad", call=tick).state == "active"


def test_a_key_held_by_an_open_transaction_delays_only_its_schedule(postgres_url):
    app = App(postgres_url)
    app.migrate()
    set_clock(app, START)
    for name in ("held", "free"):
        app.schedules.create(name, "@hourly", app.bind("tick", key=name))
    with psycopg.connect(postgres_url) as connection:
        app.enqueue("tick", key="held", tx=connection)
        set_clock(app, START + HOUR)
        eventually(lambda: fire(app) or filed(app, "free"))
        assert filed(app, "held") == []
        connection.rollback()
    set_clock(app, START + HOUR + 1)
    eventually(lambda: fire(app) or filed(app, "held"))
    assert hours(app) == [(1, False), (1, False)]
    app.close()


def test_rivals_file_each_occurrence_once(app, tick, url, monkeypatch):
    monkeypatch.setattr(firing, "BATCH", 7)
    for n in range(100):
        app.schedules.create(f"s{n}", "@hourly", tick, catch_up=86400)
    set_clock(app, START + 3.5 * HOUR)
    rivals = [App(url) for _ in range(4)]
    with ThreadPoolExecutor(len(rivals)) as pool:
        list(pool.map(fire, rivals))
    for rival in rivals:
        rival.close()
    runs = [job.meta["schedule"] for job in app.jobs.list(limit=1000)]
    assert len(runs) == len({(run["id"], run["due_at"]) for run in runs}) == 300


@settings(
    max_examples=12,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.sampled_from(CHANGES), rules(), st.lists(st.integers(-10_000, 10_000), max_size=6))
def test_stepping_through_a_clock_change_files_each_occurrence_once(app, tick, change, rule, steps):
    (tz, moment), (text, hours, minutes) = change, rule
    start, end = moment - 43_200, moment + 43_200
    set_clock(app, start)
    app.schedules.create("s", text, tick, tz=tz, catch_up=86400)
    try:
        for step in [*sorted(steps), end - moment]:
            set_clock(app, moment + step)
            fire(app)
        assert [due for due, _ in filed(app)] == expected_times(ZoneInfo(tz), hours, minutes, start, end)
    finally:
        app.schedules.delete("s")
        app.jobs.delete(task="tick")
