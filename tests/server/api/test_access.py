"""Credentials, tenants and quotas."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import jwt
import pytest

from oarlock import App, ConfigurationError
from oarlock.server import Server
from oarlock.server.api.ids import to_uuid
from oarlock.server.auth import Credentials
from oarlock.server.settings import ServerSettings
from tests.server.api.support import (
    ADMIN_TOKEN,
    CREDENTIALS,
    JWT_SECRET,
    READ_ONLY_TOKEN,
    WORKER_TOKEN,
    Served,
    Tenant,
    token_of,
)
from tests.support.helpers import eventually

WORKER_ROUTES = ("lease", "heartbeat", "complete", "fail", "settle")
ADMIN_ROUTES = ("/limits/", "/tenants/erase")


@pytest.mark.parametrize(
    ("scope", "writes"),
    [
        *((each, False) for each in ("jobs:read", "read:jobs", "Jobs.Read", "jobs.readonly", ["jobs:read"])),
        *((each, False) for each in ("jobs:view", "jobs:list", "jobs:ro", "jobs.readall")),
        *(
            (each, False)
            for each in ("jobs:read billing:write", "https://api.example/read_only", "read jobs:write")
        ),
        *(
            (each, True)
            for each in ("jobs:read jobs:write", "read:q write:q", "Jobs.ReadWrite", "openid threads profile")
        ),
    ],
)
def test_a_scope_for_reading_does_not_write(scope, writes):
    credentials = Credentials(ServerSettings(jwt_secret=JWT_SECRET))
    for claim in ("scope", "scp"):
        assert credentials.identify(token_of("acme", **{claim: scope})).writes == writes


@pytest.mark.slow
def test_a_jwts_audience_is_checked_and_a_refusal_says_why(served, make_project, sqlite_url):
    strict = Served(make_project(sqlite_url), "--jwt-secret", JWT_SECRET, "--jwt-audience", "queue")
    for audience in ("queue", ["billing", "queue"]):
        assert strict.api(token_of("acme", aud=audience)).get("/whoami")["tenant"] == "acme"
    for server, token, why in [
        (strict, token_of("acme", aud="billing"), "not this server's audience"),
        (strict, token_of("acme"), "has no aud"),
        (served, token_of("acme", aud="queue"), "no --jwt-audience"),
        (served, token_of("acme", nbf=time.time() + 300), "in the future"),
        (served, token_of("acme", secret="another-secret-of-thirty-two-bytes", aud="queue"), "unknown"),
    ]:
        assert why in server.api(token).get("/whoami", 401)["error"]


def test_the_read_only_token_reads_every_tenant_and_the_metrics(served, tenant, other):
    reader, job_id = served.api(READ_ONLY_TOKEN), tenant.create()
    assert reader.get(f"/jobs/{job_id}")["tenant_id"] == tenant.name
    assert reader.request("GET", f"/jobs/{job_id}", {"Oarlock-Tenant": other.name}).status_code == 403
    assert served.get("/metrics", headers=reader.headers).status_code == 200


def routes_of(served):
    paths = served.get("/openapi.json").json()["paths"]
    return [
        (method.upper(), path.removeprefix("/api/v1"))
        for path, methods in paths.items()
        for method in methods
        if path.startswith("/api/v1/")
    ]


def test_every_route_with_every_kind_of_credential(served):
    strangers = [
        None,
        "unknown",
        "acme-key-51d",
        token_of("acme", exp=time.time() - 120),
        token_of("acme", secret="another-secret-of-thirty-two-bytes"),
        token_of(""),
        jwt.encode({"sub": "acme"}, JWT_SECRET),
        jwt.encode({"sub": "acme", "exp": time.time() + 600}, None, algorithm="none"),
    ]
    may = {
        "acme-key-51d0": {"read", "write"},
        "globex-key-2c47": {"read", "write"},
        "acme-reader-90be": {"read"},
        token_of("acme"): {"read", "write"},
        token_of("acme", scope="read write"): {"read", "write"},
        token_of("acme", scope="openid read"): {"read"},
        READ_ONLY_TOKEN: {"read"},
        WORKER_TOKEN: {"work"},
        ADMIN_TOKEN: {"read", "write", "work", "admin"},
    }
    routes = [
        each for each in routes_of(served) if not each[1].startswith("/watch/")
    ]  # which has its own token
    assert len(routes) == 59
    for method, template in routes:
        need = "work" if template.endswith(WORKER_ROUTES) else "read" if method == "GET" else "write"
        need = "admin" if template.startswith(ADMIN_ROUTES) else need
        path = template.format(id=to_uuid(2**62), queue="unused")
        body = {"queue": "unused"} if method == "POST" else None
        for token in [*strangers, *may]:
            status = served.api(token).request(method, path, json=body).status_code
            expected = {401} if token not in may else {200, 400, 404} if need in may[token] else {403}
            assert status in expected, (method, template, token)
    for path in ("/health", "/ready", "/openapi.json", "/openapi.yaml", "/docs"):
        assert served.get(path).status_code == 200
    assert not any(token in served.process.log for token in may)


def test_a_tenant_can_neither_see_nor_touch_anothers(tenant, other):
    other.queue = tenant.queue
    step = {"name": "a", "task_name": "t", "queue": tenant.queue}
    ids = {
        "dlq": tenant.info(tenant.dead_letter()).id,
        "jobs": tenant.create(),
        "cron": tenant.post("/cron", 201, name="same", cron_expr="@yearly", task_name="t")["cron_id"],
        "job-sets": tenant.post("/job-sets", 201)["job_set_id"],
        "workflows": tenant.post("/workflows", 201, name="w", steps=[step])["workflow_id"],
    }
    lists = {"/jobs": "jobs", "/dlq": "dead_letters", "/cron": "crons", "/workflows": "workflows"}
    before = {path: tenant.get(path) for path in lists}
    for method, template in routes_of(tenant.served):
        if "{id}" in template and not template.endswith(WORKER_ROUTES):
            path = template.format(id=ids[template.split("/")[1]])
            body = {"name": "signal"} if template.endswith("signal") else {}
            assert other.request(method, path, json=body).status_code == 403, template
    for path, field in (lists | {"/queues": "queues"}).items():
        assert other.get(path)[field] == []
    assert set(other.get("/stats").values()) == {0}
    assert other.post("/jobs/cancel", 200) == {"cancelled": 0}
    assert other.post("/dlq/replay", 200)["replayed"] == 0
    other.post("/cron", 201, name="same", cron_expr="@yearly", task_name="t")
    other.post(f"/queues/{tenant.queue}/pause", 200, reason="other fields are ignored")
    other.create()
    assert {path: tenant.get(path) for path in lists} == before
    leased = [*tenant.lease(max_jobs=9), *tenant.lease(max_jobs=9)]
    assert [each["job"]["tenant_id"] for each in leased] == [tenant.name] * 2


def test_keys_and_limits_are_each_tenants_own(tenant, other):
    other.queue = tenant.queue
    config = {"queue": tenant.queue, "key": "k", "limits": [{"name": "only one", "concurrency": 1}]}
    for each in (tenant, other):
        body = {"task_name": "t", "config": config}
        assert each.request("POST", "/jobs", {"Idempotency-Key": "same"}, json=body).json()["created"]
    assert len(tenant.lease(max_jobs=2)) == 2
    tenant.post("/jobs", 403, task_name="t", config={"limits": [{"name": "all", "rate": 1, "shared": True}]})


def test_the_admin_sees_all_and_may_act_for_one(tenant, other):
    admin, job_id = tenant.served.admin, tenant.create()
    unowned = tenant.served.app.enqueue("t", queue=tenant.queue)
    assert [job["id"] for job in admin.get("/jobs", queue=tenant.queue)["jobs"]] == [
        to_uuid(unowned.id),
        job_id,
    ]
    tenant.get(f"/jobs/{unowned.id}", 403)
    acting = {"Oarlock-Tenant": tenant.name}
    assert [job["id"] for job in admin.request("GET", "/jobs", acting).json()["jobs"]] == [job_id]
    assert other.request("GET", "/jobs", acting).status_code == 403

    admin.post(f"/queues/{tenant.queue}/pause", 200)
    assert tenant.post(f"/queues/{tenant.queue}/resume", 200)["paused"]
    assert tenant.lease() == []


@pytest.mark.slow
def test_quotas(project):
    flags = ["--max-waiting-jobs", "5,large=50", "--max-request-rate", "chatty=2"]
    served = Served(project, *CREDENTIALS, *flags)
    small, large, chatty = (Tenant(served, name) for name in ("small", "large", "chatty"))
    job = {"task_name": "t", "config": {"queue": small.queue}}
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: small.request("POST", "/jobs", json=job), range(16)))
    assert 1 <= project.app.jobs.count(tenant="small") <= 5
    while (refused := small.request("POST", "/jobs", json=job)).status_code == 201:
        answers.append(refused)
    assert (
        [answer.status_code for answer in answers].count(201) == project.app.jobs.count(tenant="small") == 5
    )
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    small.post("/workflows", 429, name="w", steps=[{"name": "a", "task_name": "t"}])
    wide = {"name": "a", "task_name": "t", "fan_out": {"path": "items"}}
    large.post("/workflows", 429, name="w", context={"items": [0] * 51}, steps=[wide])
    small.lease_one()
    small.post("/jobs/batch", 429, jobs=[job] * 2)
    first, repeat = (
        small.request("POST", "/jobs", json=job, headers={"Idempotency-Key": "k"}) for _ in range(2)
    )
    assert (first.status_code, repeat.status_code, repeat.json()["created"]) == (201, 201, False)
    large.post("/jobs/batch", 201, jobs=[job] * 50)

    refused = next(a for _ in range(200) if (a := chatty.request("GET", "/whoami")).status_code == 429)
    assert refused.headers["Retry-After"] == "1"
    small.get("/whoami")
    eventually(lambda: chatty.request("GET", "/whoami").status_code == 200)


@pytest.mark.slow
def test_credentials_come_from_files_as_people_save_them_and_from_the_environment(make_project, sqlite_url):
    project = make_project(sqlite_url)
    keys = "\ufeff# billing\r\nkey-one:acme \r\n\r\nkey-two : globex:ro, key#3:initech  # the last"
    (project.folder / "keys").write_text(keys, newline="")
    (project.folder / "worker").write_text(f"{WORKER_TOKEN}\r\n")
    env = {"OARLOCK_WORKER_TOKEN_FILE": "worker", "QUEUEFLOW_JWT_SECRET": JWT_SECRET}
    env |= {"OARLOCK_ADMIN_TOKEN": ADMIN_TOKEN, "QUEUEFLOW_DEFAULT_QUEUE": "inbox"}
    flags = ["--api-keys-file", "keys", "--cors-origins", "https://app.example", "--access-log"]
    served = Served(project, *flags, "--database-url", sqlite_url, "--api-port", 0, env=env)
    tokens = ["key-one", "key-two", "key#3", token_of("hooli"), ADMIN_TOKEN]
    assert [served.api(token).get("/whoami")["tenant"] for token in tokens] == [
        "acme",
        "globex",
        "initech",
        "hooli",
        "",
    ]
    served.admin.post("/jobs", 201, task_name="t")
    assert len(served.worker.post("/queues/inbox/lease", 200)["jobs"]) == 1
    served.process.await_log("/lease")
    assert not any(token in served.process.log for token in [*tokens, WORKER_TOKEN, JWT_SECRET])

    for origin, allowed in [("https://app.example", "https://app.example"), ("https://else.example", None)]:
        answer = served.get("/health", headers={"Origin": origin})
        assert answer.headers.get("Access-Control-Allow-Origin") == allowed


def test_cors_is_off_by_default(served):
    assert (
        "Access-Control-Allow-Origin"
        not in served.get("/health", headers={"Origin": "https://a.example"}).headers
    )


@pytest.mark.slow
def test_development_mode_takes_any_token_on_this_machine(make_project, sqlite_url):
    anyone = Served(make_project(sqlite_url), "--dev").api("anything")
    assert anyone.get("/whoami") == {"tenant": "tenant1", "access": "read_write"}
    anyone.post("/jobs", 201, task_name="t")
    assert len(anyone.post("/queues/default/lease", 200)["jobs"]) == 1
    assert anyone.request("GET", "/whoami", {"Host": "some.example"}).status_code == 403


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "has no credentials"),
        (["--dev", "--host", "0.0.0.0"], "loopback only"),
        (["--api-keys-file", "missing"], "No such file"),
        (["--api-keys-file", "/dev/zero"], "longer than"),
    ],
)
def test_it_refuses_to_start(make_project, sqlite_url, flags, cause):
    done = make_project(sqlite_url).cli("serve", "--port", 0, *flags, check=False)
    assert done.returncode == 1
    assert re.fullmatch(f"oarlock: .*{cause}.*\n", done.stderr)


def test_a_missing_extra_is_one_line(make_project, sqlite_url):
    script = "import sys; sys.modules['litestar'] = None; from oarlock.cli import main; main()"
    process = make_project(sqlite_url).start("serve", "--dev", "--port", 0, python=("-c", script))
    assert process.wait() == 1
    assert (
        process.log == "oarlock: the server needs Oarlock's 'server' extra: pip install 'oarlock[server]'\n"
    )


@pytest.mark.parametrize(
    "options",
    [
        {"api_keys": ["hunter2"]},
        {"api_keys": ["hunter2:acme:admin"]},
        {"api_keys": ["hunter2:acme", "hunter2:globex"]},
        {"api_keys": ["hunter2:acme"], "worker_token": "hunter2"},
        {"api_keys": "hunter2:acme"},
        {"admin_token": "hunter2 hunter2"},
        {"admin_token": "hunter2", "max_waiting_jobs": 0},
    ],
)
def test_bad_settings_are_refused_without_quoting_a_token(sqlite_url, options):
    with pytest.raises(ConfigurationError) as caught:
        Server(App(sqlite_url), **options)
    assert "hunter2" not in str(caught.value)
