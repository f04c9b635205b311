"""Every test that takes `url`, `app` or `project` runs on SQLite and on PostgreSQL."""

import os
import uuid
from urllib.parse import urlsplit

import psycopg
import pytest

from oarlock import App
from tests.support.cluster import Cluster
from tests.support.project import Project


@pytest.fixture(autouse=True)
def _no_ambient_database(monkeypatch):
    for name in ("OARLOCK_DATABASE_URL", "DATABASE_URL", "OARLOCK_SCHEMA", "OARLOCK_LISTEN_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def server_url():
    if url := os.environ.get("OARLOCK_TEST_POSTGRES"):
        yield url
        return
    # Tests that stop a server start a durable one of their own.
    with Cluster({"fsync": "off", "max_connections": 200}) as cluster:
        yield cluster.url()


@pytest.fixture
def postgres_url(server_url):
    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(server_url, autocommit=True) as admin:
        admin.execute(f"create database {name}")
        yield urlsplit(server_url)._replace(path=f"/{name}").geturl()
        admin.execute(f"drop database {name} with (force)")


@pytest.fixture
def sqlite_url(tmp_path):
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
