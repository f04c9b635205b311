"""Published declarations, for producers that lack a task's code."""

import asyncio
import enum
import json
import sqlite3
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import datetime, time

import psycopg
import pydantic
import pytest

from oarlock import App, ConfigurationError, InvalidJob, Limit, Retry, current
from oarlock.client import declared
from oarlock.model.json_options import from_plain
from tests.store.jobs.sql_producer import enqueue_by_sql
from tests.support.helpers import advance_clock, drain, dump, sql

REFUSALS = (InvalidJob, sqlite3.IntegrityError, psycopg.errors.InvalidParameterValue)


@dataclass
class Order:
    id: int
    token: str = "a-default-that-is-secret"


class Card(pydantic.BaseModel):
    last4: str = pydantic.Field(pattern=r"^\d{4}$")


class Colour(enum.Enum):
    RED = "red"


@pytest.fixture(autouse=True)
def _read_every_time(monkeypatch):
    monkeypatch.setattr(declared, "MAX_AGE", -1)


@pytest.fixture
def make_owner(url):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(closing(App(url, **options)))


@pytest.fixture
def owner(make_owner):
    owner = make_owner(share_declarations=True)

    @owner.task(
        name="charge",
        aliases=["bill"],
        queue="payments",
        priority=3,
        retry=Retry(2, [5, 300]),
        timeout=5,
        key="{{order}} {order.id}:{rush}",
        tenant="{shop}",
        labels=["{note}"],
        limits=[
            Limit("psp:{region}", rate=50, cost="{weight}"),
            Limit("line", ordered=True, on_failure="continue"),
        ],
    )
    def charge(
        order: Order,
        shop: str,
        weight: float = 2,
        region: str = "eu",
        rush: bool = False,
        note: str | None = None,
        card: Card | None = None,
    ):
        return order.id

    return owner


def by_sql_function(app, task, args, **options):
    named = "".join(f", {name} => :{name}" for name in options)
    statement = f"select {{enqueue}}(cast(:task as text), cast(:args as text){named})"
    return sql(app, statement, task=task, args=json.dumps(args), **options)[0][0]


PRODUCERS = {
    "python": lambda app, task, args, **options: app.enqueue(task, args, **options).id,
    "async": lambda app, task, args, **options: asyncio.run(app.aenqueue(task, args, **options)).id,
    "sql": lambda app, task, args, **options: enqueue_by_sql(app, {"task": task, "args": args, **options})[0],
}


@pytest.fixture(params=[*PRODUCERS, "function"])
def produce(request, app):
    """Enqueues with an app that has no tasks, and gives the job."""
    send = PRODUCERS.get(request.param) or (by_sql_function if app._database.remote else PRODUCERS["sql"])
    return lambda *args, **options: app.job(send(app, *args, **options))


def options_of(job):
    return [
        getattr(job, name)
        for name in ("queue", "priority", "retry", "timeout", "key", "tenant", "labels", "limits")
    ]


@pytest.mark.parametrize(
    "more", [{}, {"weight": 7.2, "region": 'ü "x" \\ {y}', "rush": True, "note": "n", "card": None}]
)
def test_every_producer_makes_the_job_that_the_tasks_own_code_would(owner, produce, more):
    drain(owner)
    own = owner.tasks["charge"].enqueue(Order(7), "acme", **more)
    expected = options_of(own.info())
    own.cancel()
    job = produce("bill", {"order": {"id": 7}, "shop": "acme", **more})
    assert options_of(job) == expected
    drain(owner)
    assert owner.job(job.id).result == 7
    assert "a-default-that-is-secret" not in str(owner.declarations.list())


def test_what_a_producer_gives_wins(owner, produce):
    drain(owner)
    job = produce("charge", {"order": {"id": 7}, "shop": "acme"}, queue="slow", key="mine")
    assert (job.queue, job.key, job.timeout) == ("slow", "mine", 5)


@pytest.mark.parametrize(
    "change",
    [{"shop": None}, {"shop": 1}, {"typo": 1}, {"order": []}, {"rush": 1}, {"weight": 51}, {"order": {}}],
)
def test_arguments_that_do_not_fit_are_refused(owner, produce, change):
    drain(owner)
    args = {
        name: value
        for name, value in ({"order": {"id": 7}, "shop": "a"} | change).items()
        if value is not None
    }
    with pytest.raises(REFUSALS, match=r"do not fit|never fit|ever fit|cannot be filled in"):
        produce("charge", args)
    assert owner.jobs.count() == 0


def test_python_checks_the_whole_schema_and_never_quotes_a_value(app, owner):
    drain(owner)
    with pytest.raises(InvalidJob, match=r"'card\.last4' must have pattern") as refusal:
        app.enqueue("charge", {"order": {"id": 7}, "shop": "a", "card": {"last4": "4242424242"}})
    assert "4242" not in str(refusal.value)


def test_nothing_changes_unless_the_owner_turns_it_on(make_owner, produce):
    private = make_owner()
    private.task(name="charge", queue="payments")(lambda n: None)
    drain(private)
    assert produce("charge", {"typo": 1}).queue == "default"
    private.declarations.publish()
    assert produce("charge", {"n": 1}).queue == "payments"
    assert [private.declarations.withdraw("charge") for _ in range(2)] == [1, 0]
    assert produce("charge", {"typo": 1}).queue == "default"


def test_of_two_versions_the_newer_gives_the_options_and_either_may_take_the_arguments(make_owner, produce):
    old, new = make_owner(share_declarations=True), make_owner(share_declarations=True)
    old.task(name="send", queue="old")(lambda to: None)
    new.task(name="send", queue="new")(lambda recipients: None)
    for version in old, new, old:  # an old worker restarts during the deploy
        advance_clock(old, 20)
        drain(version)
    assert [produce("send", args).queue for args in ({"to": 1}, {"recipients": 1})] == ["new", "new"]
    advance_clock(old, 61)
    drain(old)  # the deploy was rolled back
    assert produce("send", {"to": 1}).queue == "old"
    with pytest.raises(REFUSALS, match="do not fit"):
        produce("send", {"recipients": 1})


@pytest.mark.parametrize("key", ["{at}", "{times[0]}", "{colour}", "{n:05}", "{n!r}"])
def test_a_template_that_only_python_can_spell_is_never_guessed(make_owner, produce, key):
    owner = make_owner()

    @owner.task(name="report", key=key)
    def report(at: datetime, times: list[time | None], colour: Colour, n: int): ...

    owner.declarations.publish()
    args = {"at": "2030-01-01T00:00:00Z", "times": ["10:00:00Z"], "colour": "red", "n": 1}
    with pytest.raises(REFUSALS, match="cannot be filled in"):
        produce("report", args)
    assert produce("report", args, key="mine").key == "mine"


def test_a_task_declared_as_encrypted_is_never_stored_in_clear(app, make_owner):
    keys = {"encryption_keys": ["k" * 32]}
    owner = make_owner(encrypt=True, **keys)
    owner.task(name="login")(lambda password: None)
    owner.declarations.publish()
    for send in PRODUCERS.values():
        with pytest.raises((*REFUSALS, ConfigurationError), match="encrypt"):
            send(app, "login", {"password": "hunter2"})
    assert make_owner(**keys).enqueue("login", {"password": "hunter2"}).info().encrypted
    assert "hunter2" not in dump(app)


def test_schedules_events_and_children_by_name_get_the_declaration(app, owner):
    owner.declarations.publish()
    args = {"order": {"id": 7}, "shop": "acme"}
    app.subscriptions.add("ordered", "charge")
    assert app.publish("ordered", args)[0].info().queue == "payments"
    assert app.schedules.create("monthly", "@monthly", app.bind("charge", args)).queue == "payments"

    @app.task
    def parent():
        return current().spawn("child", app.bind("charge", args | {"order": {"id": 8}})).id

    job = parent.enqueue()
    drain(app)
    assert app.job(job.result(0)).queue == "payments"


@pytest.mark.parametrize(
    "options",
    [
        {"retry": {"delay": []}},
        {"retry": {"delay": [1, -1]}},
        {"retry": {"delay": [1], "backoff": "linear"}},
        {"limits": [{"name": "a", "rate": 5, "cost": 6}]},
        {"limits": [{"name": "a", "rate": 5, "cost": -1}]},
        {"limits": [{"name": "a", "ordered": True, "cost": 0}]},
        {"limits": [{"name": "a", "rate": 5, "on_failure": "continue"}]},
        {"limits": [{"name": "a", "ordered": True, "on_failure": "skip"}]},
    ],
)
def test_sql_refuses_the_delays_and_costs_that_python_does(app, options):
    with pytest.raises(InvalidJob):
        from_plain(options)
    with pytest.raises(REFUSALS[1:], match="oarlock: "):
        enqueue_by_sql(app, {"task": "any", **options})


def test_a_job_sets_callback_and_a_spawned_child_get_their_declarations(make_owner):
    owner, producer = make_owner(share_declarations=True), make_owner()
    owner.task(name="report", queue="reports")(lambda token=None: None)
    owner.declarations.publish()

    @producer.task(secret=["token"])
    def parent(token):
        current().spawn("child", producer.bind("report", {"token": token}))

    with pytest.raises(InvalidJob):
        producer.job_sets.create(on_end=producer.bind("report", {"typo": 1}))
    producer.job_sets.create(on_end=producer.bind("report")).close()
    parent.enqueue("t0psecret")
    drain(producer)
    assert [job.queue for job in producer.jobs.list(task="report")] == ["reports"] * 2
    assert sql(producer, "select count(*) from {job} where meta like :marked", marked="%secret%") == [(1,)]
