"""Tasks, options and retry policies, as they are checked when given."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

import oarlock
from oarlock import App, ConfigurationError, InvalidJob, OarlockError, Retry, Snooze


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prority": 1}, "did you mean 'priority'"),
        ({"priority": 2**31}, "priority must be"),
        ({"priority": 1.5}, "priority must be"),
        ({"queue": " "}, "not blank"),
        ({"queue": "é" * 128}, "255 bytes"),
        ({"queue": "a\0"}, "control characters"),
        ({"key": "k" * 1025}, "1024 bytes"),
        ({"delay": -1}, "delay must be"),
        ({"delay": float("nan")}, "delay must be"),
        ({"delay": "60"}, "delay must be"),
        ({"run_at": datetime.fromisoformat("2030-01-01")}, "time zone"),
        ({"run_at": datetime.max.replace(tzinfo=UTC)}, "9998"),
        ({"delay": 1, "run_at": datetime.now(UTC)}, "cannot be combined"),
        ({"delay": 10, "expires": 5}, "expires before it is due"),
        ({"timeout": 0}, "longer than zero"),
        ({"retry": 3}, "a Retry"),
        ({"executor": "thread"}, "'process'"),
        ({"on_conflict": "replace"}, "without key"),
        ({"labels": "gpu"}, "a list"),
    ],
)
def test_a_bad_option_is_refused_wherever_it_is_given(options, cause):
    app = App()
    task = app.task(name="t")(lambda: None)
    for give in (
        lambda: task.using(**options),
        lambda: app.bind("other", **options),
        lambda: app.task(name="new", **options)(lambda: None),
    ):
        with pytest.raises(InvalidJob, match=cause):
            give()


def test_the_call_overrides_the_declaration_which_overrides_the_defaults(app, url):
    task = app.task(name="t", queue="declared", priority=1, timeout=5, delay=60)(lambda: None)
    jobs = [
        task.using(priority=2, timeout=None, run_at=datetime.now(UTC) - timedelta(1)).enqueue(),
        task.enqueue(),
        app.enqueue("t", priority=3),
        App(url).enqueue("t"),
    ]
    assert [(info.queue, info.priority, info.timeout, info.state) for info in (j.info() for j in jobs)] == [
        ("declared", 2, None, "ready"),
        ("declared", 1, 5, "scheduled"),
        ("declared", 3, 5, "scheduled"),
        ("default", 0, None, "ready"),
    ]
    assert jobs[0].info().retry == Retry(25, 3, "exponential", 2, 21600, 0.1)


def test_options_never_mix_with_arguments(app):
    job = app.task(name="t")(lambda self, queue, tx: None).enqueue(self=1, queue="mine", tx=2)
    assert (job.info().queue, job.info().args) == ("default", {"self": 1, "queue": "mine", "tx": 2})


def test_a_declaration_that_cannot_work_is_refused():
    app = App()
    app.task(name="taken")(lambda: None)
    for declare, cause in [
        (lambda: app.task(name="taken")(lambda: None), "two tasks"),
        (lambda: app.task(name="t", aliases=["taken"])(lambda: None), "two tasks"),
        (lambda: app.task("name"), "name="),
        (lambda: app.task(name="t")(lambda: (yield)), "generator"),
        (lambda: app.task(name="t", executor="process")(lambda: None), "top level"),
        (lambda: app.task(name="t", retry_on=int)(lambda: None), "retry_on"),
        (lambda: Snooze(-1), "Snooze"),
    ]:
        with pytest.raises(InvalidJob, match=cause):
            declare()
    assert list(app.tasks) == ["taken"]
    with pytest.raises(ConfigurationError, match="concurrency"):
        app.worker(concurrency=0)
    with pytest.raises(OarlockError, match="only inside a task"):
        oarlock.current()


@pytest.mark.parametrize(
    ("backoff", "delays"),
    [("fixed", [2, 2, 2, 2]), ("linear", [2, 4, 6, 100]), ("exponential", [2, 6, 18, 100])],
)
def test_backoffs_grow_up_to_their_cap(backoff, delays):
    retry = Retry(delay=timedelta(seconds=2), backoff=backoff, factor=3, max_delay=100, jitter=0)
    assert [retry._delay_after(attempt) for attempt in (1, 2, 3, 2**31 - 1)] == delays


def test_jitter_spreads_even_capped_delays():
    delays = [Retry(max_delay=100)._delay_after(20) for _ in range(1000)]
    assert 90 <= min(delays) < 95 < 105 < max(delays) <= 110.001


@pytest.mark.parametrize("field", [{"attempts": 0}, {"backoff": "cubic"}, {"jitter": 2}, {"factor": 0.5}])
def test_a_bad_retry_policy_is_refused(field):
    with pytest.raises(InvalidJob, match=next(iter(field))):
        Retry(**field)


@pytest.mark.slow
def test_a_task_has_one_name_whether_its_file_is_imported_or_run(sqlite_url, make_project):
    project = make_project(sqlite_url)
    (project.folder / "shop").mkdir()
    (project.folder / "shop/__init__.py").touch()
    project.write("@app.task\ndef ship(): ...\nship.enqueue()", module="shop/tasks")
    for python in (["shop/tasks.py"], ["-m", "shop.tasks"], ["-c", "import shop.tasks"]):
        assert project.start(python=python).wait() == 0
    assert [job.task for job in project.app.jobs.list()] == ["shop.tasks.ship"] * 3


def test_importing_oarlock_and_declaring_an_app_is_light(tmp_path):
    code = "import sys, oarlock; oarlock.App('postgresql:///name'); oarlock.App(); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    heavy = {"psycopg", "asyncpg", "sqlalchemy", "django", "pydantic", "typer", "click", "rich", "litestar"}
    assert (heavy | {"uvicorn", "http.server", "oarlock.worker.worker"}).isdisjoint(output.split())
    assert list(tmp_path.iterdir()) == []


TYPED = """\
from typing import assert_type
from oarlock import App, Call, Job

app = App()

@app.task
def add(a: int, b: int = 1) -> int: return a + b

@app.task(queue="q")
async def shout(text: str) -> str: return text

async def main() -> None:
    assert_type(add(1), int)
    assert_type(await shout("a"), str)
    assert_type(add.enqueue(1).result(), int)
    assert_type(await shout.using(delay=1).aenqueue("a"), Job[str])
    assert_type(shout.bind("a"), Call[str])
    assert_type(app.enqueue_many([add.bind(1)]), list[Job[int]])
    add.enqueue("1")  # wrong
    add.enqueue()  # wrong
    add.using(priority=1).enqueue(1, c=2)  # wrong
    shout.bind(1)  # wrong
    await shout.aenqueue(text=None)  # wrong
    add.using(prority=1)  # wrong
    add.using(priority="high")  # wrong
"""


@pytest.mark.slow
def test_mypy_rejects_wrong_arguments_and_nothing_else(tmp_path, pytestconfig):
    (tmp_path / "typed.py").write_text(TYPED)
    cache = f"--cache-dir={pytestconfig.rootpath / '.mypy_cache/tests'}"
    command = [sys.executable, "-m", "mypy", "--strict", cache, "typed.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    assert found == {n for n, line in enumerate(TYPED.splitlines(), 1) if line.endswith("# wrong")}, report
