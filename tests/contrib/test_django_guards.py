"""What keeps Oarlock from harming the data of a Django project."""

from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.helpers import new_database

SITE = Path(__file__).parent / "site"


def shell(site, script, settings=""):
    (site.folder / "changed.py").write_text(f"from settings import *\n{settings}")
    return site.run("manage.py", "shell", "--settings=changed", "-c", script)


UNDOING = """
from django.core.management import call_command
from django.db import DatabaseError, connection
from oarlock import App
from oarlock.contrib.django import app

run = connection.cursor().execute
on_postgres = connection.vendor == "postgresql"

def everything():
    return sorted(run('''
        select relname from pg_class where relnamespace = 'public'::regnamespace
        union all select proname from pg_proc where pronamespace = 'public'::regnamespace
        union all select typname from pg_type where typnamespace = 'public'::regnamespace
    ''' if on_postgres else "select name from sqlite_master").fetchall())

call_command("migrate", "lab", "0001", verbosity=0)
run("create table public_posting (title text)")
staging = App(app._database.url, schema="public_staging")
staging.enqueue("kept")
before = everything()
call_command("migrate", "oarlock", verbosity=0)
app.enqueue("dropped")
assert everything() != before
if on_postgres:
    run("create view report as select id from jobs")
    try:
        call_command("migrate", "oarlock", "zero", verbosity=0)
    except DatabaseError as error:
        assert "report" in str(error)
    assert len(run("select * from report").fetchall()) == 1
    run("drop view report")
call_command("migrate", "oarlock", "zero", verbosity=0)
assert everything() == before, set(everything()) ^ set(before)
print("staging has", staging.jobs.count())
"""


@pytest.mark.slow
def test_undoing_the_migration_drops_all_that_it_made_and_no_more(checkout, url):
    site = checkout(SITE, SITE_DATABASE=url)
    assert "staging has 1" in shell(site, UNDOING, 'OARLOCK = {"SCHEMA": "public"}')


@pytest.mark.slow
def test_a_flag_cannot_move_the_jobs_out_of_djangos_database(checkout, sqlite_url):
    site = checkout(SITE, SITE_DATABASE=sqlite_url)
    script = f"""if True:
        from django.core.management import CommandError, call_command
        call_command("migrate", verbosity=0)
        for command in (["worker", "--drain"], ["enqueue", "lab.tasks.count_apart"]):
            try:
                call_command("oarlock", *command, "--database=sqlite:///elsewhere.db")
            except CommandError as error:
                print(error)
        call_command("oarlock", "enqueue", "lab.tasks.count_apart", "--database={sqlite_url}")
    """
    assert shell(site, script).count('set OARLOCK["LISTEN_URL"]') == 2
    assert not (site.folder / "elsewhere.db").exists()


@pytest.mark.parametrize(
    ("settings", "outcome"),
    [
        ("", "a Sandbox needs Django's test database"),
        ('DATABASES["default"]["TEST"] = {"NAME": database["NAME"]}', "opened"),
    ],
)
def test_a_sandbox_opens_only_on_a_database_for_tests(checkout, sqlite_url, settings, outcome):
    script = """if True:
        from oarlock import ConfigurationError
        from oarlock.contrib.django import app
        from oarlock.testing import Sandbox
        try:
            with Sandbox(app):
                print("opened")
        except ConfigurationError as error:
            print(error)
    """
    assert outcome in shell(checkout(SITE, SITE_DATABASE=sqlite_url), script, settings)


WITH_ANOTHER_ALIAS = """
import asyncio
from django.core.management import call_command
from django.db import connections, transaction
import oarlock
from oarlock.contrib.django import app

@app.task(name="stray", retry=oarlock.Retry(attempts=1))
def stray():
    job, other = oarlock.current(), connections["other"]
    with transaction.atomic(using="other"):
        for call in (lambda: job.step("one", int, tx=other), lambda: job.complete(tx=other)):
            try:
                call()
            except oarlock.InvalidJob as error:
                print(error)
        return other.cursor().execute("select 'still usable'").fetchone()[0]

call_command("migrate", verbosity=0)
job = stray.enqueue()
asyncio.run(app.worker(drain=True).run())
print(job.result(30))
"""


@pytest.mark.slow
@pytest.mark.unpooled
def test_a_job_is_refused_the_connection_of_another_alias(checkout, postgres_url, direct_server_url):
    with new_database(direct_server_url) as other:
        settings = f'DATABASES["other"] = database | {{"NAME": "{urlsplit(other).path[1:]}"}}'
        log = shell(checkout(SITE, SITE_DATABASE=postgres_url), WITH_ANOTHER_ALIAS, settings)
    assert log.count("but the jobs are in 'default'") == 2
    assert "still usable" in log
