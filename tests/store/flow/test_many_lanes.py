"""Large claims over more lanes than one claim looks at."""

import json
import math
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime
from urllib.parse import quote

import pytest

from oarlock import App, Limit
from oarlock.model.claims import Outcome, Scope
from oarlock.store.fetching.claimer import Claimer
from oarlock.store.flow import limits
from oarlock.store.jobs import leases
from oarlock.store.jobs import outcomes as settling
from tests.support.helpers import advance_clock, drain, eventually, sql

LANES = 150
CLAIM = 40


@pytest.fixture(autouse=True)
def _scans_from_the_head(monkeypatch):
    """On a busy machine a claimer would find scans slow, and learn of a new priority only by the clock."""
    monkeypatch.setattr("oarlock.store.fetching.scanner.CHEAP_SCAN", math.inf)


def fill(app, names, depth, concurrency=1, task="task", **options):
    app.enqueue_many(
        app.bind(task, {"lane": name}, limits=[Limit(name, concurrency=concurrency)], **options)
        for _ in range(depth)
        for name in names
    )


def claiming(app, count=CLAIM, **scope):
    claimer = Claimer(app._database, Scope(**scope))
    lease = app._database.run(leases.open_lease("remote", 600))

    def claim():
        claimer.scanner.scan()  # which it would otherwise do by the clock
        return claimer.claim(lease, count)

    return claim


def complete(app, claims):
    outcomes = [Outcome(claim, "completed") for claim in claims]
    assert len(app._database.run(settling.complete(outcomes), single=True)) == len(claims)


def lane_of(claim):
    return json.loads(claim.args)["lane"]


def serve(app, claim, times):
    """Claim and complete so many times, and give the claims."""
    served = []
    for _ in range(times):
        served += (claims := claim())
        complete(app, claims)
    return served


@pytest.fixture
def busy(app):
    """Claims from more lanes than it can serve at once, and is part of the way round them."""
    fill(app, [f"old{n}" for n in range(LANES)], depth=12)
    claim = claiming(app)
    serve(app, claim, 12)
    return claim


def test_every_lane_is_served_before_any_is_served_again(app):
    fill(app, [f"old{n}" for n in range(LANES)], depth=6)
    served = [lane_of(each) for each in serve(app, claiming(app), 16)]
    for times in (1, 2, 3):
        counts = Counter(served[: times * LANES + CLAIM])
        assert (len(counts), min(counts.values()), max(counts.values())) == (LANES, times, times + 1)


def test_lanes_that_stay_full_give_no_more_and_open_again(app):
    app.task(name="task")(lambda lane: None)
    fill(app, [f"old{n}" for n in range(LANES)], depth=2)
    claim = claiming(app)
    held = [each for _ in range(8) for each in claim()]
    advance_clock(app, 1)
    held += [each for _ in range(8) for each in claim()]
    assert len({each.args for each in held}) == len(held) == LANES
    assert len(app.jobs.list(state="blocked", limit=1000)) == LANES
    complete(app, held)
    drain(app)
    assert sql(app, "select count(*) from {job}") == sql(app, "select count(*) from {lane}") == [(0,)]


def test_new_lanes_do_not_put_off_the_old_ones_for_ever(app):
    fill(app, [f"old{n}" for n in range(LANES)], depth=2)
    claim, old = claiming(app), 0
    for wave in range(20):
        fill(app, [f"new{wave}-{n}" for n in range(CLAIM)], depth=1)
        claims = claim()
        old += sum("old" in each.args for each in claims)
        complete(app, claims)
    assert old == 2 * LANES


def test_lanes_that_a_claim_had_no_room_for_go_first_in_the_next(app):
    fill(app, [str(n) for n in range(40)], depth=30, concurrency=3)
    claim, served = claiming(app, count=100), Counter()
    for _ in range(8):
        claims = claim()
        served.update(each.args for each in claims)
        complete(app, claims)
    assert len(served) == 40
    assert min(served.values()) > max(served.values()) / 2


def test_quick_jobs_close_no_lane_and_leave_no_hint(app, busy):
    claims = busy()
    assert len(claims) == CLAIM
    assert sql(app, "select id from {lane} where gate is not null") == []
    complete(app, claims)
    assert sql(app, "select id from {hint}") == []


@pytest.mark.slow
def test_a_drain_leaves_nothing_behind(app, busy):
    app.task(name="task")(lambda lane: None)
    drain(app)
    advance_clock(app, limits.LINGER + 1)
    app._database.run(limits.forget_idle())
    for table in ("job", "lane", "limiter"):
        assert sql(app, f"select count(*) from {{{table}}}") == [(0,)]


def test_a_limit_that_is_changed_is_obeyed(app):
    fill(app, [f"old{n}" for n in range(LANES)], depth=20, concurrency=2)
    claim = claiming(app, count=2 * CLAIM)
    serve(app, claim, 12)
    app.limits.set("old7", concurrency=1)
    app.limits.set("old8", rate=1, per=3600)
    rounds = [Counter(map(lane_of, serve(app, claim, 1))) for _ in range(16)]
    assert max(each["old7"] for each in rounds) == 1
    assert sum(each["old7"] for each in rounds) > 1
    assert sum(each["old8"] for each in rounds) == 1
    assert max(each["old9"] for each in rounds) == 2


def test_a_second_task_gets_its_turn_at_a_busy_limit(app, busy):
    fill(app, ["old7"], depth=1, task="other", run_at=datetime(2000, 1, 1, tzinfo=UTC))
    rounds = [[each.task for each in serve(app, busy, 1) if lane_of(each) == "old7"] for _ in range(16)]
    assert max(map(len, rounds)) == 1
    assert ["other"] in rounds


def test_a_lane_that_waits_for_a_job_of_another_queue_is_woken_by_its_end(app, busy):
    held = busy()
    fill(app, [lane_of(held[0])], depth=1, queue="other")
    other = claiming(app, queues=frozenset(["other"]))
    assert other() == []
    assert app.jobs.count(queue="other", state="blocked") == 1
    complete(app, held)
    assert len(other()) == 1


@pytest.mark.parametrize("options", [{"group": "g"}, {"priority": 1}])
def test_a_group_or_a_higher_priority_does_not_wait_for_the_round(app, busy, options):
    job = app.enqueue("task", **options)
    assert job.id in [each.id for each in busy()]


def test_full_lanes_do_not_keep_a_lower_priority_waiting(app, busy):
    job = app.enqueue("task", priority=-1, labels=["in a lane"])
    assert job.id in [each.id for _ in range(12) for each in busy()]


def test_a_worker_that_trails_another_takes_no_lower_priority(app, busy):
    trailing = claiming(app)
    serve(app, trailing, 2)
    app.enqueue("task", priority=-1)
    for _ in range(4):  # from one place after another
        held = busy() + busy()
        claims = trailing()
        assert {each.rank for each in claims} == {0}
        complete(app, held + claims)


def test_lanes_that_empty_let_no_lower_priority_in(app, busy):
    emptied = [job.id for job in app.jobs.list(state="ready", limit=2000) if job.args["lane"].endswith("7")]
    app.jobs.cancel(ids=emptied)
    app.enqueue("task", priority=-1)
    assert {each.rank for each in serve(app, busy, 8)} == {0}


@pytest.mark.unpooled
def test_claims_work_where_sessions_default_to_repeatable_read(postgres_url):
    options = quote(r"-c default_transaction_isolation=repeatable\ read")
    with closing(App(f"{postgres_url}?options={options}")) as app:
        fill(app, [f"old{n}" for n in range(LANES)], depth=12)
        assert len(set(map(lane_of, serve(app, claiming(app), 8)))) == LANES


def test_a_claim_passes_over_what_its_worker_may_not_take(app):
    fill(app, [f"ours{n}" for n in range(LANES)], depth=12, labels=["ours"])
    others = {
        "paused": {"tenant": "paused", "labels": ["ours"]},
        "unknown": {"task": "unknown", "labels": ["ours"]},
        "unlabelled": {},
        "excluded": {"labels": ["ours", "theirs"]},
    }
    for name, options in others.items():
        fill(app, [name], depth=12, **options)
    serve(app, claiming(app), 12)
    app.queues.pause("default", tenant="paused")
    scope = {"tasks": ["task"], "labels": ["ours"], "except_labels": ["theirs"]}
    claim = claiming(app, **{name: frozenset(values) for name, values in scope.items()})
    assert set(map(lane_of, serve(app, claim, 12))) == {f"ours{n}" for n in range(LANES)}


@pytest.mark.slow
def test_rival_claims_exceed_no_limit_and_strand_no_job(app):
    names = [f"old{n}" for n in range(LANES)]
    fill(app, names, depth=12)
    fill(app, names[:3], depth=12, task="other")
    running = {}

    def work(seed):
        claim, chance, held = claiming(app), random.Random(seed), []

        def step():
            for each in claim():
                assert running.setdefault(lane_of(each), each.id) == each.id
                held.append(each)
            chance.shuffle(held)
            ending = [held.pop() for _ in range(chance.randint(len(held) // 2, len(held)))]
            for each in ending:
                del running[lane_of(each)]
            complete(app, ending)
            return not sql(app, "select 1 from {job} limit 1")

        eventually(step, timeout=90)

    with ThreadPoolExecutor() as threads:
        list(threads.map(work, range(3)))
    assert app.jobs.count(state="completed") == 12 * (LANES + 3)
