"""Most tests share one server for each database, and keep apart by having a tenant and a queue each."""

from contextlib import closing

import pytest

from tests.server.api.support import CREDENTIALS, Served, Tenant
from tests.support.helpers import new_database
from tests.support.project import Project


@pytest.fixture(scope="session")
def served_on_sqlite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    with closing(Project(folder / "project", f"sqlite:///{folder}/jobs.db")) as project:
        yield Served(project, *CREDENTIALS)


@pytest.fixture(scope="session")
def served_on_postgres(server_url, tmp_path_factory):
    with (
        new_database(server_url) as url,
        closing(Project(tmp_path_factory.mktemp("served") / "project", url)) as project,
    ):
        yield Served(project, *CREDENTIALS)


@pytest.fixture(params=["sqlite", "postgres"])
def served(request):
    served = request.getfixturevalue(f"served_on_{request.param}")
    logged = len(served.process.log)
    yield served
    assert "Traceback" not in served.process.log[logged:], served.process.log[logged:]


@pytest.fixture
def tenant(served):
    return Tenant(served)


@pytest.fixture
def other(served):
    return Tenant(served)
