"""Every test that takes `url`, `app` or `project` runs on SQLite and on PostgreSQL.

With OARLOCK_TEST_POOLER set, PostgreSQL is reached through PgBouncer in transaction mode.
"""

import compileall
import gc
import os
import shutil
import signal
import tempfile
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import oarlock
from oarlock import App
from tests.support import tools
from tests.support.cluster import Cluster
from tests.support.helpers import new_database
from tests.support.pooler import FORGETFUL, Pooler
from tests.support.project import Project

# These have tests of a first use, so their databases start empty. The rest get a copy of a migrated one,
# which takes half the time of migrating.
STARTING_EMPTY = (
    "tests/cli/",
    "tests/contrib/",
    "tests/hosting/",
    "tests/importers/",
    "tests/store/database/test_connections.py",
    "tests/store/database/test_deadlines.py",
    "tests/store/database/test_schema.py",
    "tests/store/database/test_transactions.py::test_a_first_use",
    "tests/store/reports/test_doctor.py",
    "tests/store/reports/test_schema_checks.py",
    "tests/store/sqlite/",
    "tests/test_docs.py",
    "tests/testing/",
    "tests/upgrades/",
)
MEMORY = "/dev/shm"


@pytest.fixture(autouse=True)
def _no_ambient_database(monkeypatch):
    for name in ("OARLOCK_DATABASE_URL", "DATABASE_URL", "OARLOCK_SCHEMA", "OARLOCK_LISTEN_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def direct_server_url():
    if url := os.environ.get("OARLOCK_TEST_POSTGRES"):
        yield url
        return
    # Tests that stop a server start a durable one of their own.
    with Cluster({"fsync": "off", "max_connections": 200}) as cluster:
        yield cluster.url()


@pytest.fixture(scope="session")
def server_url(direct_server_url):
    if not os.environ.get("OARLOCK_TEST_POOLER"):
        yield direct_server_url
        return
    # Oarlock prepares no statement behind a pooler, but the drivers that the tests use as callers do.
    with Pooler(direct_server_url, prepared_statements=True, default_pool_size=40, **FORGETFUL) as pooler:
        yield pooler.url(direct_server_url)


@pytest.fixture(scope="session")
def migrated_template(direct_server_url):
    with new_database(direct_server_url) as url:
        app = App(url, schema="oarlock")
        app.migrate()
        app.close()
        yield urlsplit(url).path[1:]


@pytest.fixture
def postgres_url(request, server_url, direct_server_url):
    server = direct_server_url if request.node.get_closest_marker("unpooled") else server_url
    empty = request.node.nodeid.startswith(STARTING_EMPTY)
    with new_database(server, "template1" if empty else request.getfixturevalue("migrated_template")) as url:
        yield url


@pytest.fixture(scope="session")
def migrated_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "jobs.db"
    with closing(App(f"sqlite:///{path}", schema="oarlock")) as app:
        app.migrate()
    return path


@pytest.fixture
def sqlite_url(request, tmp_path):
    if not request.node.nodeid.startswith(STARTING_EMPTY):
        shutil.copy(request.getfixturevalue("migrated_file"), tmp_path)
    return f"sqlite:///{tmp_path}/jobs.db"


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def app(url):
    app = App(url)
    yield app
    app.close()


@pytest.fixture
def make_project(tmp_path):
    """Call with a URL. Whatever the projects start is ended after the test."""
    projects = []

    def make(url):
        projects.append(Project(tmp_path / f"project{len(projects)}", url))
        return projects[-1]

    yield make
    for project in projects:
        project.close()


@pytest.fixture
def project(url, make_project):
    return make_project(url)


def pytest_configure(config):
    # Servers and workers have process groups of their own, so only their fixtures' teardown ends them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Under PYTHONDONTWRITEBYTECODE, each of the hundreds of processes that tests start would compile it all.
    compileall.compile_dir(Path(oarlock.__file__).parent, quiet=1)
    if "TMPDIR" not in os.environ and _memory_can_hold_databases():
        tempfile.tempdir = MEMORY


def _memory_can_hold_databases():
    """No test cuts the power, so none needs a disk. Containers often have only 64 MB here, and `noexec`."""
    if not os.access(MEMORY, os.W_OK):
        return False
    return shutil.disk_usage(MEMORY).free > 4 * 2**30 and not os.statvfs(MEMORY).f_flag & os.ST_NOEXEC


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What collection imports lives to the end, so the garbage collector need never walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    tools.allowed = bool(item.get_closest_marker("tools") or os.environ.get("OARLOCK_TEST_POOLER"))
