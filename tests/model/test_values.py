"""Arguments, results and errors: what arrives, and what is refused."""

import enum
import functools
import math
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oarlock
from oarlock import App, InvalidJob, JobFailed, Retry
from tests.support.helpers import drain


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Line:
    price: Decimal
    colour: Colour


class Order(msgspec.Struct):
    lines: list[Line]


class Customer(pydantic.BaseModel, strict=True):
    id: UUID
    full_name: str = pydantic.Field(alias="fullName")
    score: float = 0.0


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


def echo(app, annotation, name="echo"):
    def function(value):
        return value

    function.__annotations__ = {"value": annotation, "return": annotation}
    return app.task(name=name)(function)


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), 1)


CARRIED = [
    (UUID, uuid4()),
    (datetime, datetime(2030, 1, 2, 3, 4, 5, 6, timezone(timedelta(hours=5, minutes=45)))),
    (datetime, datetime.fromisoformat("2030-01-02")),
    (date, date(2030, 1, 2)),
    (timedelta, timedelta(days=1, microseconds=1)),
    (Decimal, Decimal("0.10")),
    (bytes, bytes(range(256))),
    (Colour, Colour.RED),
    (Path, Path("a/b")),
    (Order, Order([Line(Decimal("1.50"), Colour.RED)])),
    (Customer, Customer(id=uuid4(), fullName="Zoë")),
    (list[Customer] | None, [Customer(id=uuid4(), fullName="")]),
    (tuple[int, str], (1, "a")),
    (set[int], {1, 2}),
    (dict[int, float], {2: 1e308, 1: 0.1 + 0.2}),
    (int, 10**30),
    (str, "nul \0 separator \x1e quote '\" backslash \\u0000 emoji 🚣"),
    (Any, {"z": None, "a": [1.0, True]}),
    (Any, nested(99)),
    (str, "x" * 1_000_000),
]


def test_values_arrive_and_return_as_they_were_given(app):
    jobs = [echo(app, annotation, f"echo{n}").enqueue(value) for n, (annotation, value) in enumerate(CARRIED)]
    drain(app)
    assert [repr(job.result(0)) for job in jobs] == [repr(value) for _, value in CARRIED]


def test_a_time_in_a_repeated_hour_keeps_its_instant_and_offset(app):
    given = datetime(2030, 11, 3, 1, 30, fold=1, tzinfo=ZoneInfo("America/Chicago"))
    job = echo(app, datetime).enqueue(given)
    drain(app)
    assert job.result(0).isoformat() == "2030-11-03T01:30:00-06:00"


@pytest.mark.slow
@settings(deadline=None, derandomize=True, database=None)
@given(
    st.recursive(
        st.none() | st.integers() | st.floats() | st.text(st.characters()) | st.binary() | st.decimals(0, 9),
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text() | st.integers(), inner),
        max_leaves=5,
    )
)
def test_any_value_arrives_equal_or_is_refused(value):
    task = echo(App(), Any)
    try:
        call = task.bind(value)
    except InvalidJob:
        return
    assert task._signature.load(call._args) == {"value": value}


def circular():
    value = []
    value.append(value)
    return value


REFUSED = [
    (int, "1", "Expected `int`"),
    (int, True, "Expected `int`"),
    (Literal["a"], "b", "Invalid enum"),
    (Annotated[int, msgspec.Meta(gt=0)], 0, ">= 1"),
    (float, math.nan, "nan"),
    (Any, {"deep": [math.inf]}, "inf"),
    (Customer, Customer(id=uuid4(), fullName="", score=math.nan), ""),
    (Customer, {"id": "no"}, "fullName"),
    (Login, Login(password="secret"), "would not arrive"),
    (Any, datetime.now(UTC), "would not arrive"),
    (Any, {1: 2}, "would not arrive"),
    (Any, object(), "type object"),
    (str, "\ud800", "surrogate"),
    (Any, nested(101), "100 deep"),
    (Any, nested(100_000), "100 deep"),
    (Any, circular(), "contains itself"),
    (str, "x" * 1024 * 1024, "limit of 1,048,576"),
    ("Undefined", 1, "unusable"),
]


@pytest.mark.parametrize(("annotation", "value", "cause"), REFUSED, ids=range(len(REFUSED)))
def test_a_value_that_would_not_arrive_is_refused_by_name_before_any_sql(tmp_path, annotation, value, cause):
    with pytest.raises(InvalidJob, match="'value'") as refusal:
        echo(App(tmp_path / "jobs.db"), annotation).enqueue(value)
    assert cause in str(refusal.value)
    assert list(tmp_path.iterdir()) == []


def test_one_bad_call_keeps_a_whole_bulk_enqueue_out(app):
    task = echo(app, int)
    with pytest.raises(InvalidJob):
        app.enqueue_many(task.bind(value) for value in [1, 2, "three"])
    assert app.jobs.count() == 0


def test_the_size_limit_is_a_setting(url):
    app = App(url, max_payload_bytes=4_000_000)
    job = echo(app, str).enqueue("x" * 3_000_000)
    drain(app)
    assert len(job.result(0)) == 3_000_000


def test_every_kind_of_parameter_is_passed_by_name(app):
    @app.task
    def mixed(a: int, /, b: int = 2, *, c: UUID | None = None, **rest: date) -> str:
        return f"{a} {b} {c} {rest['day']:%Y}"

    job = mixed.enqueue(1, day=date(2030, 1, 1))
    drain(app)
    assert (job.info().args, job.result(0)) == ({"a": 1, "day": "2030-01-01"}, "1 2 None 2030")
    for args, kwargs, cause in [((), {}, "missing"), ((1, 2, 3), {}, "too many"), ((1, 2), {"b": 2}, "'b'")]:
        with pytest.raises(InvalidJob, match=cause):
            mixed.enqueue(*args, **kwargs)


def test_arguments_that_no_longer_fit_fail_that_job_for_good(app):
    stored = [
        {"value": {"lines": [{"price": "1", "colour": "blue"}]}},
        {},
        {"value": {"lines": []}, "old": 1},
    ]
    jobs = [app.enqueue("echo", args) for args in stored]
    good = echo(app, Order).enqueue(Order([]))
    drain(app, deploy_window=0)
    for job, cause in zip(jobs, [r"lines\[0\]\.colour", "'value' of echo is missing", "'old'"], strict=True):
        with pytest.raises(JobFailed, match=f"invalid_arguments.*{cause}"):
            job.result(0)
    assert good.result(0) == Order([])


class Demanding(Exception):
    def __init__(self, code, *, detail):
        super().__init__(f"{code}: {detail}")


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def test_no_result_or_error_can_keep_a_job_from_ending(app, url):
    with open(__file__) as file:
        endings = {
            "InvalidResult: the result cannot be stored: JSON cannot hold an object of type TextIO": file,
            "InvalidResult: the result cannot be stored: it contains a lone surrogate": "\udc80",
            "InvalidResult: the result cannot be stored: JSON cannot hold the number nan": math.nan,
            "InvalidResult: the result cannot be stored: its 2,000,002 bytes": "x" * 2_000_000,
            "Demanding: 7: no": Demanding(7, detail="no"),
            "Unprintable: (its __str__ raised)": Unprintable(),
            r"ValueError: \x00 \ud800 \x1e \x1b[2J": ValueError("\0 \ud800 \x1e \x1b[2J"),
            "KeyError: 'xxx": KeyError("x" * 10_000_000),
        }

        @app.task(retry=Retry(attempts=1))
        def end(name: str):
            if isinstance(ending := endings.get(name), Exception):
                raise ending
            return ending

        jobs = {name: end.enqueue(name) for name in endings}
        good = end.enqueue("well")
        drain(app)
    reader = App(url)
    for name, job in jobs.items():
        with pytest.raises(JobFailed) as failure:
            reader.jobs.handle(job.id).result(0)
        assert failure.value.error.startswith(name)
    assert good.result(0) is None
    assert len(msgspec.json.encode(reader.jobs.list())) < 50_000


def test_a_result_is_checked_against_its_annotation_and_is_not_retried(app):
    @app.task
    def count() -> int:
        with pytest.raises(InvalidJob, match="progress"):
            oarlock.current().progress(object())
        return "three"

    job = count.enqueue()
    drain(app)
    with pytest.raises(JobFailed, match=r"invalid_result.*return annotation"):
        job.result(0)


async def test_long_names_many_keys_and_large_payloads_meet_no_limit_of_notify(app):
    queue = "é" * 127
    task = app.task(name="n" * 255, queue=queue)(lambda text: len(text))
    async with app.worker(queues=[queue]):
        calls = [task.using(key=f"{n:0>1024}").bind("") for n in range(1000)]
        jobs = await app.aenqueue_many([*calls, task.bind("x" * 1_000_000)])
        assert [await job.aresult(60) for job in jobs[-2:]] == [0, 1_000_000]
