"""Each `sslmode` against a server that has a certificate."""

import os
import traceback
from types import SimpleNamespace
from urllib.parse import quote

import psycopg
import pytest

from oarlock import App, ConfigurationError, DatabaseUnavailable
from tests.server.api.support import Served
from tests.support import tools
from tests.support.cluster import Cluster
from tests.support.helpers import eventually, sql

pytestmark = pytest.mark.tools

PASSWORD = "s3cr3t/@: ?&ssl=false%"
RULES = """
local all postgres trust
host all postgres 127.0.0.1/32 trust
host all either 127.0.0.1/32 scram-sha-256
hostssl all strict 127.0.0.1/32 scram-sha-256
hostssl all certified 127.0.0.1/32 cert
"""


def self_signed(stem, name):
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", f"{stem}.key"]
    tools.run("openssl", "req", "-x509", *key, "-subj", f"/CN={name}", "-out", f"{stem}.crt")
    os.chmod(f"{stem}.key", 0o600)


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    """The server's certificate is for the name localhost, and not for its address."""
    client = tmp_path_factory.mktemp("certificates") / "client"
    self_signed(client, "certified")
    with Cluster({"fsync": "off"}) as cluster:
        data = cluster.data_dir
        with psycopg.connect(cluster.url(), autocommit=True) as admin:
            for role in ("either", "strict", "certified"):
                admin.execute(f"create role \"{role}\" superuser login password '{PASSWORD}'")
        self_signed(data / "server", "localhost")
        os.chown(data / "server.key", data.stat().st_uid, data.stat().st_gid)
        (data / "clients.crt").write_bytes(client.with_suffix(".crt").read_bytes())
        (data / "pg_hba.conf").write_text(RULES)
        cluster.settings |= {"ssl": "on", "ssl_ca_file": "clients.crt"}
        cluster.restart()

        def url(query, user="either", host="localhost", scheme="postgresql"):
            query = query.format(ca=data / "server.crt", client=client)
            place = f"{user}:{quote(PASSWORD, safe='')}@{host}:{cluster.port}"
            return f"{scheme}://{place}/postgres?hostaddr=127.0.0.1&{query}"

        yield SimpleNamespace(url=url, admin_url=cluster.url(), ca=data / "server.crt")


def encrypted(url):
    app = App(url)
    [(answer,)] = sql(app, "select ssl from pg_stat_ssl where pid = pg_backend_pid()")
    app.close()
    return answer


@pytest.mark.parametrize(
    ("query", "parts", "expected"),
    [
        ("sslmode=disable", {}, False),
        ("sslmode=allow", {}, False),
        ("sslmode=allow", {"user": "strict"}, True),
        ("application_name=shop", {}, True),
        ("sslmode=prefer", {"scheme": "postgres"}, True),
        ("sslmode=require&channel_binding=require", {}, True),
        ("sslmode=verify-ca&sslrootcert={ca}", {"host": "127.0.0.1"}, True),
        ("sslmode=verify-full&sslrootcert={ca}", {}, True),
        ("ssl=verify-full&sslrootcert={ca}", {"scheme": "postgresql+asyncpg"}, True),
        ("ssl=true", {}, True),
        ("sslmode=require&ssl=false", {}, True),
        ("sslmode=require&sslcert={client}.crt&sslkey={client}.key", {"user": "certified"}, True),
    ],
)
def test_each_mode_encrypts_as_it_says(secure, query, parts, expected):
    assert encrypted(secure.url(query, **parts)) is expected


@pytest.mark.parametrize(
    ("query", "parts", "cause"),
    [
        ("sslmode=disable", {"user": "strict"}, "no pg_hba.conf entry"),
        ("sslmode=verify-ca&sslrootcert={client}.crt", {}, "certificate verify failed"),
        ("sslmode=verify-ca&sslrootcert={client}.missing", {}, "does not exist"),
        ("sslmode=verify-full&sslrootcert={ca}", {"host": "127.0.0.1"}, "does not match host name"),
        ("sslmode=verify-full&sslrootcert={ca}&ssl=true", {"host": "127.0.0.1"}, "does not match host name"),
        ("sslmode=require", {"user": "certified"}, "requires a valid client certificate"),
    ],
)
def test_a_check_that_fails_is_named_and_nothing_weaker_is_tried(secure, query, parts, cause):
    with pytest.raises(DatabaseUnavailable, match=cause) as raised:
        App(secure.url(query, **parts)).enqueue("t")
    assert "s3cr3t" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("url", ["postgresql://127.0.0.1/x?ssl=yes", "host=127.0.0.1 sslmode=verify_full"])
def test_a_misspelt_mode_is_refused_before_connecting(url):
    with pytest.raises(ConfigurationError, match="sslmode must be one of"):
        App(url).enqueue("t")


def test_libpqs_environment_applies(secure, monkeypatch):
    monkeypatch.setenv("PGSSLMODE", "verify-full")
    monkeypatch.setenv("PGSSLROOTCERT", str(secure.ca))
    assert encrypted(secure.url("application_name=shop"))
    with pytest.raises(DatabaseUnavailable, match="does not match host name"):
        encrypted(secure.url("application_name=shop", host="127.0.0.1"))


def test_the_library_the_commands_and_the_server_agree(secure, make_project):
    query = "ssl=verify-full&sslrootcert={ca}"
    project = make_project(secure.url(query, scheme="postgresql+asyncpg"))
    project.write('app.task(name="t")(lambda: 7)')
    worker = project.worker(ready=False)
    impostor = secure.url(query, host="127.0.0.1", scheme="postgresql+asyncpg")
    refused = [
        project.start(*command.split(), "--database", impostor) for command in ("jobs list", "worker tasks")
    ]
    served = Served(project, "--dev")
    served.api("dev").post("/jobs", 201, task_name="t")
    assert project.app.jobs.handle(project.app.jobs.list(task="t")[0].id).result(60) == 7
    with psycopg.connect(secure.admin_url, autocommit=True) as admin:
        sessions = (
            "select ssl, query from pg_stat_ssl join pg_stat_activity using (pid) where usename = 'either'"
        )
        eventually(lambda: (True, 'listen "oarlock"') in admin.execute(sessions).fetchall())
        assert {ssl for ssl, _ in admin.execute(sessions)} == {True}
    for process in refused:
        assert process.wait() == 1
        assert "does not match host name" in process.log
    assert not [process for process in (worker, served.process, *refused) if "s3cr3t" in process.log]
