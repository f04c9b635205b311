"""Django's connection as `tx=`. Its settings are global, so it runs in a process of its own."""

import pytest


@pytest.mark.slow
def test_a_job_exists_only_if_the_atomic_block_commits(project):
    project.write("""
        from contextlib import suppress

        from django.conf import settings
        from django.db import connection, transaction

        url = os.environ["OARLOCK_DATABASE_URL"]
        if url.startswith("sqlite"):
            database = {"ENGINE": "django.db.backends.sqlite3", "NAME": url.removeprefix("sqlite:///")}
        else:
            from psycopg.conninfo import conninfo_to_dict

            options = conninfo_to_dict(url)
            database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname")}
            database["OPTIONS"] = options
        settings.configure(DATABASES={"default": database})

        with suppress(KeyError), transaction.atomic():
            app.enqueue("rolled back", tx=connection)
            raise KeyError
        with transaction.atomic():
            app.enqueue("committed", {"text": "50%s"}, tx=connection, key="k")
            app.enqueue("duplicate", tx=connection, key="k")
            with suppress(KeyError), transaction.atomic():
                app.enqueue("in a savepoint", tx=connection)
                raise KeyError
        app.enqueue("autocommit", tx=connection)
        asyncio.run(app.aenqueue("async", tx=connection))
    """)
    assert project.start(python=["tasks.py"]).wait() == 0
    assert [job.task for job in project.app.jobs.list()] == ["async", "autocommit", "committed"]
