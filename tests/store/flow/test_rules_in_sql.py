"""The rules of lanes and limits that both Python and PostgreSQL's functions state give the same answers."""

import json

import psycopg
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from oarlock import App
from oarlock.model.claims import Scope
from oarlock.model.limits import DEAD_LETTER_LABEL, Bound, Flow, bounds_by_identity, dump_flow
from oarlock.store.flow import lanes
from oarlock.store.sqlite.limits import Limiter

# Some look like the JSON that the SQL functions search for as text.
NAMES = st.sampled_from(["a", "b", "é'\\", '"labels":[', '"encryption_key":"', ",}", DEAD_LETTER_LABEL])
LABELS = st.frozensets(NAMES, max_size=2)
KEY_IDS = st.sampled_from(["0badf00d", "12345678"])
BOUNDS = st.builds(Bound, NAMES, concurrency=st.just(9), shared=st.booleans(), cost=st.integers(0, 3))
FLOWS = (
    st.builds(
        Flow,
        limits=st.lists(BOUNDS, max_size=2, unique_by=lambda bound: bound.name).map(tuple),
        group=st.just("") | NAMES,
        labels=LABELS.map(lambda labels: tuple(sorted(labels))),
        encryption_key=st.just("") | KEY_IDS,
    )
    .map(dump_flow)
    .filter(bool)
)
TENANTS = st.just("") | NAMES
# Each is a time since the last, what happens, a number of jobs, and their slack or their age.
CHANGES = st.lists(
    st.tuples(
        st.floats(0, 0.4) | st.floats(0, 0.02),
        st.sampled_from(["claim", "claim", "refund", "finish"]),
        st.integers(1, 9),
        st.floats(0, 1.5),
    ),
    max_size=40,
)

examples = settings(
    max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck), database=None
)


@pytest.fixture
def ask(postgres_url):
    app = App(postgres_url)
    app.migrate()
    app.close()
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        yield lambda statement, *values: connection.execute(statement, values).fetchall()


@pytest.mark.slow
@examples
@given(FLOWS, TENANTS, LABELS, LABELS, st.lists(KEY_IDS, unique=True))
def test_a_jobs_lane_its_limits_and_who_may_serve_it(ask, flow, tenant, required, excluded, key_ids):
    lane = lanes.lane_of("q", "t", tenant, flow)
    assert ask("select oarlock.lane_of('q', 't', %s, %s)", tenant, flow) == [(lane,)]
    assert dict(ask("select id, cost from oarlock.limits_of(%s, %s)", flow, tenant)) == {
        limit_id: bound.cost for limit_id, bound in bounds_by_identity(flow, tenant).items()
    }
    labels = lanes.label_filter(Scope(labels=required, except_labels=excluded), key_ids)
    serves = "select oarlock.may_serve(%s, %s, row(%s::text[], %s::text[], %s::text, %s::text[]))"
    for each in lane, lane + labels.mark:
        answer = ask(serves, each, flow, labels.required, labels.excluded, labels.mark, labels.keys)
        assert answer == [(lanes.may_serve(each, flow, labels),)]


@examples
@given(CHANGES, st.integers(1, 400), st.booleans())
def test_the_room_that_a_rate_leaves(ask, changes, rate, ample):
    limiter, stored, moment = Limiter("l"), None, 1.8e9
    for gap, change, jobs, seconds in changes:
        moment += gap
        if change == "claim":
            limiter.add_starts(jobs, moment + seconds, 1.0, moment, ample=ample)
            function, values = "add_starts(%s, %s, %s, 1, %s, %s)", (moment + seconds, moment, ample)
        elif change == "refund":
            limiter.refund(jobs, moment - seconds, 1.0, moment)
            function, values = "refund_starts(%s, %s, %s, 1, %s)", (moment - seconds, moment)
        else:
            limiter.running = jobs
            limiter.trim_slack(Bound("l", rate=rate, per=1.0), moment)
            function, values = "trim_slack(%s, %s, %s, 1, %s)", (rate, moment)
        [(stored,)] = ask(f"select oarlock.{function}", stored, jobs, *values)
        assert json.loads(stored or "[]") == limiter.starts
        room = ask("select * from oarlock.rate_room(%s, %s, 1, %s)", stored, rate, moment)
        assert room == [limiter.rate_room(Bound("l", rate=rate, per=1.0), moment)]
