"""A backup taken beside a busy worker, as docs/deployment.md says to take it."""

import sqlite3
from contextlib import closing

import pytest

from tests.support import tools
from tests.support.cluster import find_bindir
from tests.support.helpers import new_database

pytestmark = pytest.mark.unpooled


@pytest.fixture
def restore_elsewhere(url, tmp_path, direct_server_url):
    """Call to back the database up. Gives the URL of the restored copy."""

    def of_sqlite():
        source = sqlite3.connect(url.removeprefix("sqlite:///"))
        with closing(source), closing(sqlite3.connect(tmp_path / "copy.db")) as copy:
            source.backup(copy)
        return f"sqlite:///{tmp_path}/copy.db"

    def of_postgres():
        programs, dump = find_bindir(), tmp_path / "dump"
        tools.run(programs / "pg_dump", "--schema=oarlock", "--format=custom", f"--file={dump}", url)
        tools.run(programs / "pg_restore", "--exit-on-error", f"--dbname={copy_url}", dump)
        return copy_url

    if url.startswith("sqlite"):
        yield of_sqlite
    else:
        with new_database(direct_server_url) as copy_url:
            yield of_postgres


@pytest.mark.slow
def test_a_restored_backup_finishes_what_was_running_and_waiting(project, make_project, restore_elsewhere):
    tasks = 'app.task(name="held")(lambda n: (note("start"), gate("finish")) and n)'
    project.write(tasks)
    project.worker("--concurrency", 1, "--lease", 2)
    jobs = [project.app.enqueue("held", {"n": n}, key=f"key {n}") for n in range(2)]
    project.await_notes("start")
    restored = make_project(restore_elsewhere())

    assert not restored.app.enqueue("held", {"n": 1}, key="key 1").created
    jobs.append(restored.app.enqueue("held", {"n": 2}))
    restored.write(tasks)
    restored.open_gate("finish")
    restored.worker()
    assert [restored.app.jobs.handle(job.id).result(60) for job in jobs] == [0, 1, 2]
    assert restored.app.job(jobs[0].id).crashes == 1
