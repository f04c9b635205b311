"""Most tests share one server for each database, and keep apart by having a tenant and a queue each."""

from contextlib import ExitStack

import pytest

from tests.server.api.support import CREDENTIALS, Served, Tenant
from tests.support.helpers import new_database
from tests.support.project import Project


@pytest.fixture(scope="session")
def shared_servers(request, tmp_path_factory):
    servers, databases = {}, ExitStack()

    def server_on(engine):
        if engine not in servers:
            folder = tmp_path_factory.mktemp("served")
            url = f"sqlite:///{folder}/jobs.db"
            if engine == "postgres":
                url = databases.enter_context(new_database(request.getfixturevalue("server_url")))
            servers[engine] = Served(Project(folder / "project", url), *CREDENTIALS)
        return servers[engine]

    yield server_on
    for served in servers.values():
        served.project.close()
    databases.close()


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
