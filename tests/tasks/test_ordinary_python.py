"""Middleware, dependencies, task groups and registries, as applications write them."""

import asyncio
import contextvars
import functools
from contextlib import contextmanager
from typing import Annotated

import fastapi
import pytest

import oarlock
from oarlock import App, ConfigurationError, Depends, Fail, InvalidJob, Registry, Retry, RetryIn, Snooze
from tests.support.helpers import drain

tenant = contextvars.ContextVar("tenant", default=None)
outcome = contextvars.ContextVar("outcome", default=None)


def test_async_middleware_and_a_def_task_share_their_context_variables(app):
    seen = []

    @app.middleware
    async def as_acme(job):
        token = tenant.set("acme")
        async with asyncio.timeout(60):
            yield
        seen.append(outcome.get())
        tenant.reset(token)

    @app.middleware
    def inner(job):
        seen.append(tenant.get())
        yield

    @app.task
    def work():
        outcome.set("done")
        return tenant.get()

    job = work.enqueue()
    drain(app)
    assert (job.result(0), job.info().attempts, seen) == ("acme", 1, ["acme", "done"])


@pytest.mark.parametrize(
    ("raised", "retry_on", "expected"),
    [
        ([Fail("no")], None, ("failed", 1, "Fail: no")),
        ([ValueError("v"), ExceptionGroup("inner", [Fail("no")])], None, ("failed", 1, "Fail: no")),
        ([Snooze(50), Snooze(500)], None, ("scheduled", 0, None)),
        ([Snooze(50), OSError("down")], OSError, ("scheduled", 1, "OSError: down")),
        ([OSError("down")], OSError, ("scheduled", 1, "OSError: down")),
        (
            [OSError("down"), KeyError("k")],
            OSError,
            ("failed", 1, "ExceptionGroup: OSError: down; KeyError: 'k'"),
        ),
        ([KeyError("k")], lambda error: not isinstance(error, KeyError), ("failed", 1, "KeyError: 'k'")),
        ([RetryIn(500, "busy")], OSError, ("scheduled", 1, "RetryIn: busy")),
    ],
)
def test_an_exception_group_steers_the_job_as_its_contents_would(sqlite_url, raised, retry_on, expected):
    app = App(sqlite_url)

    async def raise_(error):
        raise error

    @app.task(retry_on=retry_on)
    async def work():
        async with asyncio.TaskGroup() as group:
            for error in raised:
                group.create_task(raise_(error))

    job = work.enqueue()
    drain(app)
    info = job.info()
    assert (info.state, info.attempts, info.last_error) == expected


def test_retry_in_spends_an_attempt_and_records_its_cause(app):
    @app.task(retry=Retry(attempts=2, delay=9000))
    def call(delay: int):
        raise RetryIn(delay) from OSError("429")

    soon, later = call.enqueue(0), call.enqueue(600)
    drain(app)
    assert (soon.info().reason, soon.info().last_error) == ("exhausted", "RetryIn: OSError: 429")
    assert (later.info().run_at - later.info().errors[0].at).total_seconds() == pytest.approx(600, abs=5)


def test_a_timeout_stops_an_async_task_behind_a_sync_decorator(app):
    def logged(function):
        return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))

    @app.task(timeout=0.1, retry=Retry(attempts=1))
    @logged
    async def hang():
        await asyncio.Event().wait()

    job = hang.enqueue()
    drain(app)
    [error] = job.info().errors
    assert error.type == "TimeoutError"
    assert "asyncio.Event().wait()" in error.traceback


def test_dependencies_are_supplied_for_each_attempt_and_cleaned_up(app):
    log = []

    def settings():
        log.append("settings")
        return "url"

    def open_session(url: Annotated[str, Depends(settings)]):
        try:
            yield f"session on {url}"
            log.append("commit")
        except ValueError:
            log.append("rollback")
            raise

    async def open_client(url=fastapi.Depends(settings)):
        yield "client"

    @contextmanager
    def lock():
        yield "lock"

    @app.task(retry=Retry(attempts=2, delay=0))
    def send(
        session: Annotated[str, Depends(open_session)], user_id: int, client: str = Depends(open_client)
    ):
        if oarlock.current().attempt == 1:
            raise ValueError
        return [session, user_id, client]

    @app.task
    async def asend(user_id: int, session: str = Depends(open_session), held: str = Depends(lock)):
        return [session, user_id, held]

    @app.batch(size=2)
    def send_all(user_ids: list[int], session: str = Depends(open_session)):
        return [session] * len(user_ids)

    job = send.enqueue(7)
    drain(app)
    assert (job.info().args, job.result(0)) == ({"user_id": 7}, ["session on url", 7, "client"])
    assert log == ["settings", "rollback", "settings", "commit"]
    with pytest.raises(InvalidJob, match="dependency"):
        send.enqueue(7, client="mine")

    app.dependency_overrides[open_session] = lambda: "fake"
    jobs = [asend.enqueue(7), send_all.enqueue(1), send_all.enqueue(2)]
    drain(app)
    assert [job.result(0) for job in jobs] == [["fake", 7, "lock"], "fake", "fake"]
    assert asyncio.run(asend(7, held="given")) == ["fake", 7, "given"]
    assert send_all(1) == "fake"


def test_a_registry_is_declared_alone_and_included_later(app, tmp_path):
    library, feature = Registry(), Registry()

    @library.task(name="early", aliases=["old"])
    def early() -> str:
        return oarlock.current().task

    library.schedule("nightly", "@daily", early.bind())
    with pytest.raises(ConfigurationError, match=r"app\.include"):
        early.enqueue()
    feature.include(library)
    App(tmp_path / "other.db").include(feature)
    app.include(feature)
    late = library.task(name="late")(lambda: "late")
    jobs = [early.enqueue(), app.enqueue("old"), late.enqueue()]
    drain(app)
    assert [job.result(0) for job in jobs] == ["early", "early", "late"]
    assert app.schedules.get("nightly").task == "early"
    for refused in (lambda: library.task(name="late")(lambda: None), lambda: library.include(feature)):
        with pytest.raises(InvalidJob):
            refused()


@pytest.mark.slow
def test_an_included_task_runs_in_a_process(project):
    project.write(
        "tasks = oarlock.Registry()\n@tasks.task(executor='process')\ndef pid(): return os.getpid()",
        "library",
    )
    project.write(
        """
        import library
        app.include(library.tasks)
        if __name__ == "__main__":
            job = library.pid.enqueue()
            asyncio.run(app.worker(drain=True).run())
            assert job.result(0) != os.getpid()
        """
    )
    assert project.start(python=["tasks.py"]).wait() == 0
