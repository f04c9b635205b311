"""Each check, on a history that keeps its promise and on one that just breaks it."""

from collections import Counter

import pytest

from tests.chaos.checker import CHECKS, check
from tests.chaos.evidence import Evidence, Stored
from tests.chaos.log import (
    Began,
    Cancelled,
    Ended,
    Followed,
    Guard,
    Misanswered,
    Offered,
    Paused,
    Saw,
    Stepped,
    Streamed,
    Ticked,
    Undid,
    Wrote,
)

ONE_AT_ONCE = Guard("pool", concurrency=1)
ONE_A_SECOND = Guard("rate", rate=1)
LINE = Guard("line", ordered=True)


# In these histories a job's tag is its id, unless it is a part.
def offer(kind, first, count=1, *, fate="acknowledged", guard=None, at=0.0):
    ids = list(range(first, first + count)) if fate == "acknowledged" else []
    return Offered(kind, first, count, fate, ids, [guard] if guard else [], at, at)


def ran(job, began=1.0, ended=2.0, *, claim=1, tag=None, part=""):
    return [Began(job, claim, tag or job, part, began, began), Ended(job, claim, ended)]


def done(job, claim=1):
    return Stored(job, job, result=claim)


def history(records, *jobs, **more):
    return Evidence(records, {job.id: job for job in jobs}, **more)


def job_gone(broken):
    return history([offer("plain", 1), *ran(1)], *([] if broken else [done(1)]))


def completed_unrun(broken):
    return history([offer("plain", 1), *([] if broken else ran(1))], done(1))


def pruned_unrun(broken):
    return history([offer("fleeting", 1), *([] if broken else ran(1))])


def failed_for_nothing(broken):
    return history([offer("plain" if broken else "poison", 1)], Stored(1, 1, "", "failed", "crashed"))


def cancellation_ignored(broken):
    return history([offer("plain", 1), *ran(1), Cancelled(1, broken)], done(1))


def cancelled_unasked(broken):
    return history(
        [offer("plain", 1), Cancelled(1, False if broken else None)], Stored(1, 1, "", "cancelled")
    )


def rollback_ran(broken):
    return history([offer("ordering", 1, fate="rolled back"), *(ran(1) if broken else [])])


def half_a_bulk(broken):
    return history([offer("plain", 1, 2, fate="unknown")], done(1), *([] if broken else [done(2)]))


def job_without_its_order(broken):
    return history([offer("ordering", 1, fate="unknown")], done(1), orders=Counter([] if broken else [1]))


def stale_result(broken):
    return history([offer("plain", 1), *ran(1), *ran(1, claim=2)], done(1, 1 if broken else 2))


def claimed_twice(broken):
    return history([offer("plain", 1), *ran(1, claim=1 + broken), *ran(1, claim=2)], done(1, 2))


def stale_write(broken):
    return history(
        [offer("plain", 1), *ran(1), *ran(1, 5, 6, claim=2), Wrote(1, 1, 4.5 + broken)], done(1, 2)
    )


def stale_error(broken):
    records = [offer("plain", 1), *ran(1), *ran(1, 5, 6, claim=2)]
    return history(records, done(1, 2), errors={(1, 1): 4.5 + broken})


def overlap(broken):
    records = [offer("limited", 1, 2, guard=ONE_AT_ONCE), *ran(1, 1, 2.5 + broken), *ran(2, 3, 4)]
    return history(records, done(1), done(2))


def overlap_with_a_claim_that_was_lost(broken):
    """It counts only for as long as a write shows that it was still live."""
    records = [offer("limited", 1, 2, guard=ONE_AT_ONCE), *ran(1, 1, 9), Wrote(1, 1, 2.5 + broken)]
    return history([*records, *ran(2, 3, 4), *ran(1, 5, 6, claim=2)], done(1, 2), done(2))


def burst(broken):
    records = [offer("rated", 1, 2, guard=ONE_A_SECOND), *ran(1, 1), *ran(2, 1.99 if broken else 2.01, 3)]
    return history(records, done(1), done(2))


def too_costly_at_once(broken):
    guard = Guard("memory", concurrency=4, costs=(1, 3 + broken))
    return history([offer("costly", 1, 2, guard=guard), *ran(1), *ran(2)], done(1), done(2))


def too_costly_for_a_second(broken):
    guard = Guard("tokens", rate=4, costs=(1, 3 + broken))
    return history([offer("costly", 1, 2, guard=guard), *ran(1), *ran(2)], done(1), done(2))


def paused(since, until):
    return history(
        [offer("limited", 1, guard=ONE_AT_ONCE), Paused(ONE_AT_ONCE, since, until), *ran(1)], done(1)
    )


def pause_begun_late(broken):
    return paused(1.5 - broken, 3)


def pause_ended_early(broken):
    return paused(0, 0.5 + broken)


def passing_a_job_that_has_yet_to_fail(broken):
    offers = [offer("failing in line", 1, guard=LINE), offer("ordered", 2, guard=LINE)]
    runs = [*ran(1), *ran(1, 3, 4, claim=2), *(ran(2, 2.2, 2.4) if broken else ran(2, 5, 6))]
    return history([*offers, *runs], Stored(1, 1, "", "failed", "exhausted"), done(2))


def overtaking(broken):
    """A lower id may be passed if it had yet to commit."""
    offers = [offer("ordered", 1, guard=LINE, at=0 if broken else 2), offer("ordered", 2, guard=LINE)]
    return history([*offers, *ran(2, 1, 2), *ran(1, 3, 4)], done(1), done(2))


def replacement_unrun(broken):
    return history([offer("replacing", 1, guard=ONE_AT_ONCE, at=0.5 + broken), *ran(1)], done(1))


def paid(times):
    receipt = Stored(2, 1, "receipt", result=1)
    return history([offer("payment", 1), *ran(1)], done(1), receipt, effects=Counter({1: times}))


def paid_twice(broken):
    return paid(1 + broken)


def never_paid(broken):
    return paid(1 - broken)


def enqueued_twice(broken):
    return history([offer("late", 1), *ran(1)], done(1), *([Stored(2, 1)] if broken else []))


def dead_letter_missing(broken):
    copies = [] if broken else [Stored(2, 1, "copy")]
    return history([offer("doomed", 1)], Stored(1, 1, "", "failed", "exhausted"), *copies)


def step_too_early(broken):
    records = [offer("graph", 1), Cancelled(1, True), *ran(2, 1, 2.5 + broken, tag=1), *ran(3, 3, 4, tag=1)]
    steps = [Stored(2, 1, "first", result=1), Stored(3, 1, "far", result=1)]
    return history(records, Stored(1, 1, "", "cancelled"), *steps)


def step_changed(broken):
    return history([Saw(1, "choice", 1), Saw(1, "choice", 1 + broken)])


def a_set(kind, main, *parts):
    jobs = [
        Stored(n, 1, part, result=1) for n, part in enumerate(("opener", "flaky", "late", *parts), start=2)
    ]
    return [offer(kind, 1), *(each for member in (2, 3, 4) for each in ran(member, tag=1))], main, *jobs


def callback_twice(broken):
    return history(*a_set("set", Stored(1, 1), "end", "success", *["end"] * broken))


def callback_too_early(broken):
    records, *jobs = a_set("set", Stored(1, 1), "end", "success")
    return history([*records, *ran(5, 2.5 - broken, 3, tag=1)], *jobs)


def success_of_a_set_that_failed(broken):
    failed = Stored(1, 1, "", "failed", "member_failed")
    bad = Stored(9, 1, "bad", "failed", "exhausted")
    return history(*a_set("failing set", failed, "end", *["success"] * broken), bad)


def booked(state, *undone):
    steps = [Stepped(1, n, ONE_AT_ONCE, n, n + 0.5) for n in (1, 2)]
    undos = [Undid(1, step, at) for at, step in enumerate(undone, start=5)]
    records = [offer("booking", 1), *ran(1), Cancelled(1, state == "cancelled"), *steps, *undos]
    return history(records, Stored(1, 1, "", state, result=1))


def undo_missed(broken):
    return booked("cancelled", *([1] if broken else [2, 2, 1]))


def undos_out_of_order(broken):
    return booked("cancelled", *([1, 2] if broken else [2, 1]))


def success_undone(broken):
    return booked("completed", *([2, 1] if broken else []))


def steps_overlap(broken):
    return history([Stepped(1, 1, ONE_AT_ONCE, 1, 2.5 + broken), Stepped(2, 1, ONE_AT_ONCE, 3, 4)])


def overlap_in_one_of_many_lanes(broken):
    guard = Guard("customer", concurrency=1, spread=2)
    records = [offer("limited", 1, 3, guard=guard), *ran(1, 1, 2.5 + broken), *ran(2, 1, 4), *ran(3, 3, 4)]
    return history(records, done(1), done(2), done(3))


def answered_after_being_noted(broken):
    return history([offer("plain", 1, fate="unknown"), *([offer("plain", 1)] if broken else [])])


def streamed(records, *values):
    return history(records, streams={1: list(enumerate(values, start=1))})


def value_lost(broken):
    return streamed([Streamed(1, (1, 0)), Streamed(1, (1, 1))], (1, 0), *([] if broken else [(1, 1)]))


def value_repeated(broken):
    return streamed([], (1, 0), (1, 1 - broken))


def value_of_a_stale_claim(broken):
    return streamed([], (2, 0), (1, 1) if broken else (2, 1))


def value_skipped_by_a_reader(broken):
    return streamed([Followed(1, [(1, 0), (1, 1)][broken:])], (1, 0), (1, 1))


def stored_in_the_clear(broken):
    return history([offer("encrypted", 1), *ran(1)], Stored(1, 1, result=1, encrypted=not broken))


def ticks(*filed):
    return history([Ticked("each", *each) for each in filed], occurrences={"each": range(10, 12)})


def occurrence_twice(broken):
    return ticks((10, 1), (11, 2), (11, 2 + broken))


def occurrence_missed(broken):
    return ticks((10, 1), *([] if broken else [(11, 2)]))


def occurrence_invented(broken):
    return ticks((10, 1), (11, 2), *([(12, 3)] if broken else []))


def left_waiting(broken):
    return history([offer("plain", 1), *ran(1)], Stored(1, 1, "", "blocked") if broken else done(1))


def woken_by_maintenance(broken):
    return history([offer("plain", 1), *ran(1)], done(1), rescues=["Waking 1 limits"] if broken else [])


def server_error(broken):
    return history([Misanswered("500")] if broken else [])


CAUGHT_BY = {
    "lost": [job_gone, completed_unrun, pruned_unrun, answered_after_being_noted],
    "endings": [failed_for_nothing, cancellation_ignored, cancelled_unasked],
    "rolled_back": [rollback_ran, half_a_bulk, job_without_its_order],
    "stale": [stale_result, claimed_twice, stale_write, stale_error],
    "limits": [
        overlap,
        overlap_with_a_claim_that_was_lost,
        steps_overlap,
        overlap_in_one_of_many_lanes,
        too_costly_at_once,
    ],
    "rates": [burst, too_costly_for_a_second],
    "pauses": [pause_begun_late, pause_ended_early],
    "order": [overtaking, passing_a_job_that_has_yet_to_fail],
    "keys": [replacement_unrun],
    "effects": [paid_twice, never_paid],
    "duplicates": [enqueued_twice, callback_twice],
    "workflows": [
        dead_letter_missing,
        step_too_early,
        step_changed,
        callback_too_early,
        success_of_a_set_that_failed,
    ],
    "undos": [undo_missed, undos_out_of_order, success_undone],
    "streams": [value_lost, value_repeated, value_of_a_stale_claim, value_skipped_by_a_reader],
    "secrets": [stored_in_the_clear],
    "schedules": [occurrence_twice, occurrence_missed, occurrence_invented],
    "stuck": [left_waiting, woken_by_maintenance],
    "processes": [server_error],
}


def objections(evidence):
    return [name for name, finding in check(evidence).items() if finding.violations]


@pytest.mark.parametrize("name", [each.__name__ for each in CHECKS])
def test_a_check_objects_to_a_broken_promise_and_to_nothing_else(name):
    for story in CAUGHT_BY[name]:
        assert objections(story(broken=False)) == [], story.__name__
        assert objections(story(broken=True)) == [name], story.__name__
