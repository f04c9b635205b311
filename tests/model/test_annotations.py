"""Signatures and annotations as ordinary Python code has them, and values that must arrive whole."""

import functools
import importlib
import textwrap
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated

import msgspec
import pydantic
import pytest
from django.utils.safestring import SafeString

import oarlock
from oarlock import App, InvalidJob, JobFailed, Workflow
from tests.model.test_values import Login, echo
from tests.support.helpers import drain, sql


class Card(pydantic.BaseModel):
    number: str

    @pydantic.field_serializer("number")
    def mask(self, number):
        return "*" + number[-4:]


class Draft(pydantic.BaseModel):
    note: str = pydantic.Field("", exclude=True)


@dataclass
class Pet:
    name: str


@dataclass
class Dog(Pet):
    tricks: int


@dataclass
class Parcel:
    login: Login


class Bank(pydantic.BaseModel):
    iban: str


class Cash(msgspec.Struct):
    cents: int


@dataclass
class Payment:
    by: Bank | Draft


LOSSY = [
    Login(password="t0ken"),
    {"nested": [Login(password="t0ken")]},
    Parcel(Login(password="t0ken")),
    Card(number="4242424242424242"),
    Draft(note="keep me"),
]


@pytest.mark.parametrize("value", LOSSY, ids=range(len(LOSSY)))
def test_a_value_that_would_lose_a_part_is_refused_wherever_it_is_stored(sqlite_url, value):
    app = App(sqlite_url)

    @app.task
    def in_step():
        oarlock.current().step("s", lambda: value)

    @app.task
    def in_result():
        with pytest.raises(InvalidJob, match=r"progress.*would not arrive"):
            oarlock.current().progress(value)
        return value

    jobs = [in_step.enqueue(), in_result.enqueue()]
    for store in (
        lambda: app.signal(jobs[0].id, "go", value),
        lambda: app.enqueue("by_name", {"value": value}),
        lambda: Workflow("flow", context={"value": value}),
    ):
        with pytest.raises(InvalidJob, match="would not arrive"):
            store()
    drain(app)
    for job in jobs:
        with pytest.raises(JobFailed, match="would not arrive"):
            job.result(0)


def test_a_result_may_change_its_form_but_not_lose_fields_to_its_annotation(app):
    @app.task
    def plain():
        return (1, datetime(2030, 1, 1, tzinfo=UTC), Pet("Rex"), Bank(iban="DE1"))

    @app.task
    def narrowed() -> Pet:
        return Dog("Rex", 3)

    kept, lost = plain.enqueue(), narrowed.enqueue()
    drain(app)
    assert kept.result(0) == [1, "2030-01-01T00:00:00Z", {"name": "Rex"}, {"iban": "DE1"}]
    with pytest.raises(JobFailed, match="a Dog comes back as a Pet"):
        lost.result(0)


Reversed = Annotated[
    str,
    pydantic.PlainSerializer(lambda text: "enc:" + text[::-1]),
    pydantic.BeforeValidator(lambda text: text[:3:-1] if text.startswith("enc:") else text),
]


@dataclass
class Patient:
    ssn: Reversed


def test_a_pydantic_serializer_on_a_bare_parameter_is_honoured(app):
    seen = []

    @app.task(name="keep")
    def keep(ssn: Reversed, more: list[Reversed] | None = None, patient: Patient | None = None) -> Reversed:
        seen.append((ssn, more, patient))
        return ssn

    flow = Workflow("flow")
    flow.map("each", keep, over=["123-45"], args={"more": ["123-45"]})
    job = keep.enqueue("123-45", ["123-45"], Patient("123-45"))
    app.enqueue("keep", {"ssn": "123-45"})
    app.start(flow)
    drain(app)
    assert seen[0] == ("123-45", ["123-45"], Patient("123-45"))
    assert [ssn for ssn, *_ in seen] == ["123-45"] * 3
    assert job.result(0) == "123-45"
    assert "123-45" not in str(sql(app, "select args, result from {history}"))


class Stamp(datetime):
    pass


class Count(int):
    pass


class Ratio(float):
    pass


class Money(Decimal):
    pass


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (str, SafeString("<p>hi</p>")),
        (SafeString, SafeString("<p>hi</p>")),
        (dict[str, str], {SafeString("k"): SafeString("v")}),
        (int, Count(3)),
        (float, Ratio(0.5)),
        (Decimal, Money("1.50")),
        (datetime, Stamp(2030, 1, 1, tzinfo=UTC)),
        (Stamp, Stamp(2030, 1, 1, tzinfo=UTC)),
        (Bank | Login | None, Bank(iban="DE1")),
        (Pet | Dog, Dog("Rex", 3)),
        (list[Cash | Pet | Bank | str], [Cash(1), Pet("Rex"), Bank(iban="DE1"), "none"]),
        (Payment, Payment(Bank(iban="DE1"))),
    ],
    ids=str,
)
def test_subclasses_and_unions_arrive(sqlite_url, annotation, value):
    app = App(sqlite_url)
    job = echo(app, annotation).enqueue(value)
    drain(app)
    assert job.result(0) == value
    assert not isinstance(annotation, type) or isinstance(job.result(0), annotation)


def test_members_of_a_union_that_look_alike_are_refused():
    @dataclass
    class Cat:
        name: str

    with pytest.raises(InvalidJob, match="this Cat comes back as a different Pet"):
        echo(App(), Pet | Cat).bind(Cat("Tom"))


def test_star_args_are_stored_as_one_list(app):
    @app.task
    def total(start: int = 0, *amounts: Decimal, label: str = "") -> str:
        return f"{label}{start + sum(amounts)}"

    jobs = [total.enqueue(1, Decimal("0.5"), Decimal(2), label="$"), total.enqueue()]
    drain(app)
    assert jobs[0].info().args == {"start": 1, "amounts": ["0.5", "2"], "label": "$"}
    assert [job.result(0) for job in jobs] == ["$3.5", "0"]


def test_annotations_may_be_imported_for_type_checking_only(app, tmp_path, monkeypatch, request):
    source = """
        from __future__ import annotations
        from typing import TYPE_CHECKING
        if TYPE_CHECKING:
            from decimal import Decimal as Amount
            from _typeshed import StrPath
            Amounts = list[Amount]

        def total(amounts: Amounts, path: StrPath) -> Amount:
            return sum(amounts)
    """
    name = f"typed_{request.node.callspec.id}"
    (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    job = app.task(importlib.import_module(name).total).enqueue([Decimal("0.1")] * 2, "a/b")
    drain(app)
    assert job.result(0) == Decimal("0.2")


class Session:
    pass


def by_keyword(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, session=Session(), **kwargs)

    return wrapper


def as_first(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(Session(), *args, **kwargs)

    return wrapper


def test_a_decorator_may_supply_arguments(app):
    @app.task(key="{order_id}")
    @by_keyword
    def last(order_id: int, session: Session):
        return order_id, type(session).__name__

    @app.task
    @as_first
    async def first(session: Session, order_id: int):
        return order_id, type(session).__name__

    @app.task
    @as_first
    def untyped(session, order_id):
        return order_id, type(session).__name__

    @app.batch(size=5)
    @by_keyword
    def many(order_ids: list[int], session: Session):
        return [(order_id, type(session).__name__) for order_id in order_ids]

    jobs = [task.enqueue(5) for task in (last, first, untyped, many)] + [first.enqueue(order_id=5)]
    lacking = first.enqueue()
    for args, kwargs in [(("five",), {}), ((5,), {"typo": 1})]:
        with pytest.raises(InvalidJob):
            last.enqueue(*args, **kwargs)
    drain(app)
    assert [job.result(0) for job in jobs] == [[5, "Session"]] * 5
    assert jobs[1].info().args == {"order_id": 5}
    assert (lacking.info().reason, lacking.info().attempts) == ("invalid_arguments", 1)


def test_a_decorated_task_without_annotations_has_its_templates_secrets_and_checks(app):
    def shown(session, order_id):
        return order_id

    for number, options in enumerate([{"key": "order-{order_id}"}, {"secret": ["order_id"]}]):
        job = app.task(name=f"task{number}", **options)(as_first(shown)).enqueue(5)
        assert job.info().args == {"order_id": 5}

    @app.task
    @by_keyword
    def typed(order_id: int, session): ...

    with pytest.raises(InvalidJob, match="'order_id'"):
        typed.enqueue("five")
