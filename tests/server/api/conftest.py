"""Most tests share one server for each database, and keep apart by having a tenant and a queue each."""

import uuid
from urllib.parse import urlsplit

import psycopg
import pytest

from tests.server.api.support import CREDENTIALS, Served, Tenant
from tests.support.project import Project


@pytest.fixture(scope="session")
def shared_servers(request, tmp_path_factory):
    servers = {}

    def server_on(engine):
        if engine not in servers:
            folder = tmp_path_factory.mktemp("served")
            url = f"sqlite:///{folder}/jobs.db" if engine == "sqlite" else new_database(request)
            servers[engine] = Served(Project(folder / "project", url), *CREDENTIALS)
        return servers[engine]

    yield server_on
    for served in servers.values():
        served.project.close()


def new_database(request):
    server_url, name = request.getfixturevalue("server_url"), f"test_{uuid.uuid4().hex}"
    with psycopg.connect(server_url, autocommit=True) as admin:
        admin.execute(f"create database {name}")
    return urlsplit(server_url)._replace(path=f"/{name}").geturl()


@pytest.fixture(params=["sqlite", "postgres"])
def served(request, shared_servers):
    served = shared_servers(request.param)
    logged = len(served.process.log)
    yield served
    assert "Traceback" not in served.process.log[logged:], served.process.log[logged:]


@pytest.fixture
def tenant(served):
    return Tenant(served)


@pytest.fixture
def other(served):
    return Tenant(served)
