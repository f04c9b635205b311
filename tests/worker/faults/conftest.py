import os
import signal
import sqlite3
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from tests.support.cluster import Cluster
from tests.support.proxy import Proxy


@pytest.fixture(scope="module")
def own_cluster():
    with Cluster({"fsync": "off"}) as cluster:
        yield cluster


@pytest.fixture
def cluster(own_cluster):
    """A server that the test may crash. The kernel survives, so commits need no fsync to last."""
    own_cluster.start()
    return own_cluster


@pytest.fixture
def fragile(cluster, make_project, tmp_path):
    """A project on that server."""
    return make_project(cluster.create_database(tmp_path.name))


@pytest.fixture
def proxy(cluster, fragile):
    """Stands between `fragile` and its server, for the processes that are given `proxy.url`."""
    with Proxy(cluster.port) as proxy:
        proxy.url = urlsplit(fragile.url)._replace(netloc=f"postgres@127.0.0.1:{proxy.port}").geturl()
        yield proxy


@pytest.fixture
def freeze(project):
    """Stop a process, or a group given as a negative id, at a moment when it holds no SQLite write lock."""

    def freeze(pid):
        if not project.url.startswith("sqlite"):
            return os.kill(pid, signal.SIGSTOP)
        with closing(sqlite3.connect(project.url.removeprefix("sqlite:///"), timeout=30)) as connection:
            connection.execute("begin immediate")
            os.kill(pid, signal.SIGSTOP)
            return connection.rollback()

    return freeze
