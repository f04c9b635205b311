"""A server's dispatcher finds jobs that its surveys do not show at once."""

from contextlib import closing, contextmanager

from oarlock import App
from oarlock.background import start_thread
from oarlock.model.claims import Scope
from oarlock.server.api.dispatch import Deadlines, Dispatcher, Poll
from oarlock.store.fetching.positions import Sweep


@contextmanager
def leasing(app):
    """Gives a function that leases one job, without waiting for any, and gives the ids."""

    def lease():
        poll = Poll(Scope(queues=frozenset(["default"])), count=1, seconds=3600, waits=False)
        dispatcher.submit(poll)
        return [claim.id for claim, _ in poll.answer.result(60)]

    dispatcher = Dispatcher(app._database, Deadlines(app._database))
    thread = start_thread("dispatcher", dispatcher.run)
    try:
        yield lease
    finally:
        dispatcher.stop()
        thread.join()


def test_one_lease_gets_past_thousands_of_a_paused_tenants_jobs(app, monkeypatch):
    monkeypatch.setattr("oarlock.server.api.dispatch.MAX_CLAIM_SECONDS", 60)
    app.queues.pause("default", tenant="paused")
    app.enqueue_many([app.bind("task", tenant="paused")] * 2500)
    job = app.enqueue("task", tenant="other")
    with leasing(app) as lease:
        assert [lease(), lease()] == [[job.id], []]


def test_a_new_job_is_leased_while_rescans_are_too_slow_to_show_it(postgres_url, monkeypatch):
    with closing(App(postgres_url)) as app:
        first = app.enqueue("task")
        with leasing(app) as lease:
            assert [lease(), lease()] == [[first.id], []]
            # As if an old snapshot kept a million dead rows.
            monkeypatch.setattr(Sweep, "rescan_due", lambda _: False)
            monkeypatch.setattr("oarlock.store.fetching.scanner.CHEAP_SCAN", 0)
            lease()  # a full survey that was under way is over by its answer
            second = app.enqueue("task")
            assert lease() == [second.id]
