"""A Django project, under its own test runner and under `manage.py`."""

import json
import re
from contextlib import closing
from pathlib import Path

import psutil
import psycopg
import pytest

from oarlock import App, Retry
from oarlock.store.database import migrations
from tests.support.helpers import eventually, sql
from tests.support.tools import newest_python

SITE = Path(__file__).parent / "site"
SOURCE = Path(__file__).parents[2] / "src"


def passed(log):
    assert re.search(r"^OK$", log, re.MULTILINE), log
    return int(re.search(r"Ran (\d+) test", log)[1])


def count_tests(*modules):
    return sum((SITE / "lab" / f"{module}.py").read_text().count("def test_") for module in modules)


@pytest.mark.slow
@pytest.mark.unpooled  # Django drops and clones databases, on which a pooler keeps sessions
def test_native_tasks_under_djangos_test_runner(checkout, url, app):
    site = checkout(SITE, SITE_DATABASE=url, OARLOCK_LISTEN_URL=url)
    assert passed(site.run("manage.py", "test", "lab.test_native")) == count_tests("test_native")
    assert app.migrate(), "the tests made Oarlock's tables in the real database"


@pytest.mark.parametrize(("url", "processes"), [("sqlite", 1), ("postgres", 2)], indirect=["url"])
@pytest.mark.unpooled  # Django drops and clones databases, on which a pooler keeps sessions
@pytest.mark.tools
def test_django_6_without_migrations(checkout, url, processes):
    site = checkout(SITE, newest_python(), SITE_DATABASE=url, SITE_WITHOUT_MIGRATIONS="1")
    log = site.run("manage.py", "test", f"--parallel={processes}")
    assert passed(log) == count_tests("test_native", "test_backend")


def test_each_migration_has_one_of_djangos(sqlite_url):
    folder = SOURCE / "oarlock/contrib/django/migrations"
    texts = "".join(file.read_text() for file in sorted(folder.glob("0*.py")))
    shipped = migrations.shipped(App(sqlite_url)._database.dialect)
    assert re.findall(r"MigrateTo\((\d+)\)", texts) == [str(each.version) for each in shipped]


MIGRATING = """
import json, os
from contextlib import suppress
from django.core.management import CommandError, call_command
from django.db import connection, transaction
from oarlock import SchemaError
from oarlock.contrib.django import app

def state():
    try:
        with transaction.atomic():
            return [job.task for job in app.jobs.list()]
    except SchemaError as error:
        return str(error).split(": ")[-1]

def migrate(*arguments):
    call_command("migrate", *arguments, verbosity=0)

states = [state()]
if connection.vendor == "postgresql":  # Django refuses this on SQLite
    with suppress(KeyError), transaction.atomic():
        migrate()
        app.enqueue("rolled back with the schema")
        raise KeyError
    assert connection.cursor().execute("select to_regnamespace('oarlock')").fetchone() == (None,)
os.environ["SITE_BACKFILL"] = "fails"
with suppress(RuntimeError):
    migrate()
states.append(state())
os.environ["SITE_BACKFILL"] = "works"
migrate()
states.append(state())
migrate("oarlock", "zero")
states.append(state())
migrate()
call_command("oarlock", "enqueue", "lab.tasks.count_apart")
with suppress(CommandError):  # checked against the task's signature
    call_command("oarlock", "enqueue", "lab.tasks.write", '{"text": 5}')
states.append(state())
print(json.dumps(states))
"""


@pytest.mark.slow
def test_manage_py_migrates_and_runs_commands_on_the_projects_database(checkout, url, app):
    site = checkout(SITE, SITE_DATABASE=url, DATABASE_URL="sqlite:///not-this.db")
    missing, backfill = "run `manage.py migrate`", "lab.tasks.write"
    states = json.loads(site.run("manage.py", "shell", "-c", MIGRATING).splitlines()[-1])
    assert states == [missing, [], [backfill], missing, ["lab.tasks.count_apart", backfill]]
    site.run("manage.py", "oarlock", "worker", "--drain", "--concurrency=1", "--settings=settings")
    assert [job.state for job in app.jobs.list()] == ["completed"] * 2
    assert not (site.folder / "not-this.db").exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ('OARLOCK = {"SHEMA": "x"}', "the OARLOCK setting is wrong: .*SHEMA"),
        ('OARLOCK = {"DATABASE": "jobs"}', "oarlock.E001.*'jobs', which is not in DATABASES"),
        ('OARLOCK = {"DATABASE": "other"}', "(?s)oarlock.W001.*IMMEDIATE"),
    ],
)
def test_a_wrong_setting_is_named(checkout, sqlite_url, setting, message):
    site = checkout(SITE, SITE_DATABASE=sqlite_url)
    (site.folder / "wrong.py").write_text(f"from settings import *\n{setting}")
    assert re.search(
        message, site.run("manage.py", "check", "--settings=wrong", "--fail-level=WARNING", status=1)
    )


@pytest.mark.unpooled
@pytest.mark.slow
def test_a_worker_outlives_its_sessions_and_stays_the_same_size(checkout, postgres_url):
    site, app = checkout(SITE, SITE_DATABASE=postgres_url), App(postgres_url)
    site.run("manage.py", "migrate")
    site.start("manage.py", "oarlock", "worker", "--concurrency=4").await_log("is ready")
    admin = psycopg.connect(postgres_url, autocommit=True)
    of_the_worker = "from pg_stat_activity where datname = current_database() and application_name = 'site'"

    # A retry would hide a dead connection.
    app.queues.configure("default", retry=Retry(attempts=1))

    def run(count):
        calls = [app.bind(f"lab.tasks.{a}write", {"text": "x"}) for _ in range(count // 2) for a in ("", "a")]
        jobs = app.enqueue_many(
            [*calls, app.bind("lab.tasks.shout_many", {"pks": 1}, priority=-1, delay=0.2)]
        )
        eventually(lambda: not app.jobs.count(state=["scheduled", "ready", "running"]), timeout=90)
        assert app.jobs.list(state="failed") == []
        results = [job.result for job in app.jobs.list(ids=[job.id for job in jobs[:-1]], limit=count)]
        assert {result["queries"] for result in results} == {1}
        # One for each thread of sync tasks, and Oarlock's own: three, a listener and the supervisor's.
        eventually(lambda: admin.execute(f"select count(*) {of_the_worker}").fetchone()[0] <= 4 + 5)
        [pid] = {result["pid"] for result in results}
        return psutil.Process(pid)

    app.enqueue("lab.tasks.write", {"text": "first"}).result(30)
    app.enqueue("lab.tasks.leave_a_transaction_open").result(30)
    child = run(200)
    before = child.memory_info().rss
    assert len(admin.execute(f"select pg_terminate_backend(pid, 5000) {of_the_worker}").fetchall()) > 2
    assert run(800) == child
    assert child.memory_info().rss - before < 10 * 1024 * 1024
    assert sql(app, "select text, count(*) from lab_note group by 1 order by 1") == [
        ("first", 1),
        ("x", 1000),
    ]
    admin.close()
    app.close()


OF_ANOTHER_ALIAS = """
from settings import *

database = DATABASES["default"]
database["OPTIONS"] |= {"assume_role": "pg_database_owner", "server_side_binding": True}
DATABASES = {"default": DATABASES["other"], "jobs": database}
OARLOCK = {"DATABASE": "jobs", "SCHEMA": "queue"}
"""
IN_ANOTHER_ALIAS = """
from django.core.management import CommandError, call_command
from django.db import transaction
from lab.tasks import write
from oarlock.contrib.django import app
from oarlock.store.database.operation import column

call_command("migrate", verbosity=0)
try:
    call_command("oarlock", "worker", "--drain")
except CommandError as error:
    print(error)
call_command("migrate", database="jobs", verbosity=0)
for alias in ("default", "jobs"):
    with transaction.atomic(using=alias):
        write.enqueue(f"{alias} rolled back")
        transaction.set_rollback(True, using=alias)
print([job.args["text"] for job in app.jobs.list()], app._database.run(column("select current_user")))
"""


@pytest.mark.slow
@pytest.mark.unpooled
def test_the_jobs_can_have_an_alias_a_schema_and_a_role_of_their_own(checkout, postgres_url):
    site = checkout(SITE, SITE_DATABASE=postgres_url)
    with psycopg.connect(postgres_url) as admin:  # a role that every server has
        admin.execute(f"grant create on database {admin.info.dbname} to pg_database_owner")
    (site.folder / "split.py").write_text(OF_ANOTHER_ALIAS)
    log = site.run("manage.py", "shell", "--settings=split", "-c", IN_ANOTHER_ALIAS)
    assert "is missing or old: run `manage.py migrate`" in log
    assert "['default rolled back'] ['pg_database_owner']" in log
    with closing(App(postgres_url, schema="queue", migrate=False)) as app:
        assert app.jobs.count() == 1


@pytest.mark.tools
def test_a_worker_finds_djangos_tasks(checkout, sqlite_url):
    site = checkout(SITE, newest_python(), SITE_DATABASE=sqlite_url)
    script = """if True:
        from django.core.management import call_command
        from lab.django_tasks import join, usually_immediate
        call_command("migrate", verbosity=0)
        results = [join.enqueue("a", "b"), usually_immediate.using(backend="default").enqueue()]
        call_command("oarlock", "worker", "--drain")
        print([each.task.get_result(each.id).return_value for each in results])
    """
    assert "['a b', 'done']" in site.run("manage.py", "shell", "-c", script)
