"""Undoing the steps of a durable task that failed for good or was cancelled."""

import asyncio
import threading
from dataclasses import dataclass

import pytest

import oarlock
from oarlock import Fail, Limit, Retry
from oarlock.tasks import journal
from tests.support.helpers import advance_clock, aeventually, drain, drain_through_waits


@dataclass
class Booking:
    what: str


class Agency:
    def __init__(self):
        self.effects = []
        self.errors = {}

    def book(self, what: str) -> Booking:
        self.effects.append(what)
        return Booking(what)

    def cancel(self, booking):
        if self.errors.get(booking.what):
            raise self.errors[booking.what].pop()
        self.effects.append(f"undo {booking.what}")

    async def acancel(self, booking):
        self.cancel(booking)


@pytest.fixture
def agency():
    return Agency()


@pytest.fixture(params=["def", "async"])
def trip(request, app, agency):
    """Books a flight and a hotel, and then does as its signal says."""

    def finish(verdict):
        if verdict:
            raise {"fail": Fail, "error": OSError}[verdict]("no")

    def sync_trip():
        job = oarlock.current()
        job.step("quote", agency.book, "quote")
        for what in ("flight", "hotel"):
            job.using(undo=agency.cancel).step(what, agency.book, what)
        finish(job.wait_for("verdict"))

    async def async_trip():
        job = oarlock.current()
        await job.astep("quote", agency.book, "quote")
        for what in ("flight", "hotel"):
            await job.using(undo=agency.acancel).astep(what, agency.book, what)
        finish(await job.await_for("verdict"))

    function = sync_trip if request.param == "def" else async_trip
    return app.task(name="trip", retry=Retry(attempts=2, delay=0))(function)


BOOKED = ["quote", "flight", "hotel"]
UNDONE = ["undo hotel", "undo flight"]


@pytest.mark.parametrize("ending", ["fail", "error", "cancel", None])
def test_steps_are_undone_in_reverse_unless_the_job_completes(app, agency, trip, ending):
    job = trip.using(tenant="acme", limits=[Limit("line", ordered=True)]).enqueue()
    drain(app)
    assert job.cancel() if ending == "cancel" else app.signal(job.id, "verdict", ending)
    drain(app)
    if not ending:
        assert (agency.effects, job.info().undo_id) == (BOOKED, None)
        return
    undo = app.job(job.info().undo_id)
    assert (agency.effects, undo.state, undo.undo_of, undo.tenant) == (
        BOOKED + UNDONE,
        "completed",
        job.id,
        "acme",
    )
    assert [each.undo for each in job.checkpoints()] == [None, "done", "done", None]


@pytest.mark.slow
def test_an_undo_is_retried_and_one_that_fails_is_visible_and_stops_no_other(app, agency, trip):
    agency.errors = {"hotel": [Fail("closed"), OSError("blip")]}
    job = trip.enqueue()
    app.signal(job.id, "verdict", "fail")
    drain(app)
    undo = app.jobs.handle(job.info().undo_id)
    assert (undo.info().state, agency.effects, job.retry()) == ("scheduled", BOOKED, False)
    info = drain_through_waits(app, undo)
    assert (info.reason, info.last_error) == (
        "undo_failed",
        "UndoFailed: step 'hotel' was not undone: Fail: closed",
    )
    assert ([each.undo for each in job.checkpoints()][1:3], job.retry()) == (["done", "pending"], False)
    assert undo.retry()
    drain(app)
    assert (undo.info().state, agency.effects) == ("completed", [*BOOKED, "undo flight", "undo hotel"])


@pytest.mark.slow
def test_a_retry_does_again_what_was_undone_and_can_be_undone_again(app, agency, trip):
    job = trip.enqueue()
    for _ in range(2):
        drain(app)
        assert job.cancel()
        drain(app)
        assert job.retry()
    app.signal(job.id, "verdict", None)
    drain(app)
    assert (job.result(0), agency.effects) == (None, BOOKED + [*UNDONE, "flight", "hotel"] * 2)


def test_a_rerun_from_a_later_step_also_does_again_what_was_undone(app, agency, trip):
    job = trip.enqueue()
    drain(app)
    job.cancel()
    drain(app)
    assert job.retry(from_step=job.checkpoints()[-1].name)
    drain(app)
    assert agency.effects == [*BOOKED, *UNDONE, "flight", "hotel"]


@pytest.mark.parametrize("how", ["delete", "no retention"])
def test_steps_are_undone_though_the_jobs_record_is_gone(app, agency, trip, how):
    job = trip.using(retention=0).enqueue()
    drain(app)
    assert app.jobs.delete(ids=[job.id]) if how == "delete" else job.cancel()
    drain(app)
    assert agency.effects == BOOKED + UNDONE


def test_a_step_that_completes_while_its_job_is_cancelled_is_undone(app, agency):
    started = threading.Event()

    def slow(job) -> Booking:
        started.set()
        while not job.cancelled:
            threading.Event().wait(0.01)
        return agency.book("flight")

    @app.task
    def trip():
        job = oarlock.current()
        job.using(undo=agency.cancel).step("flight", slow, job)
        job.step("hotel", agency.book, "hotel")

    async def main():
        job = trip.enqueue()
        async with app.worker():
            await aeventually(started.is_set)
            await job.acancel()
            await aeventually(lambda: len(agency.effects) == 2)

    asyncio.run(main())
    assert agency.effects == ["flight", "undo flight"]


@pytest.mark.slow
def test_undoing_passes_failures_children_and_waits_without_repeating_them(app, agency):
    ids = []

    @app.task
    def child():
        agency.book("child")

    @app.task
    def trip():
        job = oarlock.current()
        ids.append(job.id)
        job.stream.write("begun")
        try:
            job.using(undo=agency.cancel).step("train", lambda: 1 / 0)
        except ZeroDivisionError:
            job.using(undo=agency.cancel, limits=[Limit("air", concurrency=1)]).step(
                "flight", agency.book, "flight"
            )
        job.gather([job.spawn("child", child.bind())])
        job.sleep("nap", 60)
        job.using(undo=agency.cancel).step("hotel", agency.book, "hotel")
        raise Fail("no")

    job = trip.enqueue()
    drain_through_waits(app, job)
    assert (agency.effects, set(ids)) == (["flight", "child", "hotel", *UNDONE], {job.id})
    assert (list(job.stream()), list(app.jobs.handle(job.info().undo_id).stream())) == (["begun"], [])


def test_branches_that_ran_at_once_are_all_undone_however_slow_their_replay(app, agency):
    @app.task
    async def trip():
        job = oarlock.current()

        async def book(what, seconds):
            await asyncio.sleep(seconds)
            await job.using(undo=agency.acancel).astep(what, agency.book, what)

        async def fail_later():
            await job.astep("car", wait_and_fail)

        await asyncio.gather(fail_later(), book("flight", 0), book("hotel", 0.2))

    async def wait_and_fail():
        await aeventually(lambda: len(job.checkpoints()) == 2)
        raise Fail("no car")

    job = trip.enqueue()
    drain(app)
    assert agency.effects == ["flight", "hotel", *UNDONE]


def test_a_child_undoes_its_own_steps_when_its_parent_is_cancelled(app, agency, trip):
    @app.task
    def parent():
        job = oarlock.current()
        job.gather([job.spawn("trip", trip.bind())])

    job = parent.enqueue()
    drain(app)
    job.cancel()
    drain(app)
    assert agency.effects == BOOKED + UNDONE


def test_code_that_has_lost_its_undo_says_so_and_can_be_mended(app, agency, monkeypatch):
    monkeypatch.setattr(journal, "WAIT_FOR_OTHER_BRANCHES", 0)
    undo = [agency.cancel]

    @app.task
    def trip():
        job = oarlock.current()
        job.using(undo=undo[-1]).step("flight", agency.book, "flight")
        job.sleep("nap", 60)

    job = trip.enqueue()
    drain(app)
    undo.append(None)
    job.cancel()
    advance_clock(app, 61)
    drain(app)
    info = app.job(job.info().undo_id)
    assert (info.reason, "'flight'" in info.last_error) == ("incompatible", True)
    undo.pop()
    app.jobs.retry(ids=[info.id])
    drain(app)
    assert agency.effects == ["flight", "undo flight"]
