"""Outages, mounting, the documentation and the examples."""

import os
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from oarlock.server import Server
from tests.server.api.support import CREDENTIALS, WORKER_TOKEN, Served, Tenant
from tests.support.cluster import Cluster
from tests.support.helpers import eventually
from tests.support.project import Process

EXAMPLES = Path(__file__).parents[3] / "examples" / "http"


@pytest.mark.slow
def test_an_outage_is_a_503_and_the_server_recovers(make_project):
    with Cluster() as cluster:
        served = Served(make_project(cluster.url()), *CREDENTIALS)
        tenant = Tenant(served)
        job_id = tenant.create()
        leased = tenant.lease_one(lease_secs=600)

        cluster.stop("immediate")
        late = Served(make_project(cluster.url()), *CREDENTIALS)
        for server in (served, late):
            assert (server.get("/health").status_code, server.get("/ready").status_code) == (503, 503)
            server.worker.post("/queues/q/lease", 503, wait_secs=30)
        refused = tenant.request("POST", "/jobs", json={"task_name": "t"})
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        assert refused.json()["error"] == "the database is unavailable"
        tenant.report(leased, "complete", 503)

        cluster.start()
        eventually(lambda: served.get("/ready").status_code == late.get("/ready").status_code == 200)
        tenant.worker = late.worker
        tenant.report(leased, "complete")
        assert tenant.job(job_id)["status"] == "completed"
        assert tenant.create() == tenant.lease_one()["job"]["id"]
        assert "Traceback" not in served.process.log + late.process.log


async def test_it_can_be_mounted_in_starlette(app):
    server = Server(app, admin_token="admin")
    transport = httpx.ASGITransport(Starlette(routes=[Mount("/api/queues", server)]))
    options = {"base_url": "http://localhost/api/queues", "headers": {"Authorization": "Bearer admin"}}
    async with server, httpx.AsyncClient(transport=transport, **options) as client:
        created = await client.post("/api/v1/jobs", json={"task_name": "t", "config": {"queue": "a/b"}})
        [leased] = (await client.post("/api/v1/queues/a%2Fb/lease")).json()["jobs"]
        assert leased["job"]["id"] == created.json()["job_id"]
        assert (await client.get("/openapi.json")).json()["servers"] == [{"url": "/api/queues"}]


def test_a_probe_may_ask_with_head(served):
    assert served.http.head(f"{served.base}/ready").status_code == 200


def test_the_docs_page_has_every_route_and_loads_nothing(served):
    page = served.get("/docs").text
    assert all(f"<code>{path}</code>" in page for path in served.get("/openapi.json").json()["paths"])
    assert not any(word in page for word in ("http:", "https:", "<script", "<link", "src="))


@pytest.mark.skipif(not all(map(shutil.which, ["node", "curl"])), reason="needs Node.js and curl")
@pytest.mark.tools
def test_the_curl_script_is_served_by_the_node_worker(tenant, tmp_path):
    env = os.environ | {"OARLOCK_URL": tenant.base, "OARLOCK_QUEUE": tenant.queue}
    env |= {"OARLOCK_API_KEY": tenant.token, "OARLOCK_WORKER_TOKEN": WORKER_TOKEN}
    unknown = tenant.create("no such task")
    worker = Process(["node", EXAMPLES / "worker.mjs"], tmp_path / "worker.log", env=env)
    try:
        done = subprocess.run(
            ["sh", EXAMPLES / "enqueue.sh"], env=env, capture_output=True, text=True, timeout=90
        )
        assert '"result":{"greeting":"Hello, Ada"}' in done.stdout, done.stderr + worker.log
        assert tenant.get(f"/jobs/{unknown}/result")["status"] == "failed"
        worker.popen.terminate()
        assert worker.wait() == 0
    finally:
        worker.close()
