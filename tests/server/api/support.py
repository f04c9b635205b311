"""A real `oarlock serve` on a free loopback port, and clients of it."""

import re
import time
import uuid

import httpx
import jwt
from queueflow.facade import QueueFlow

from oarlock.server.api.ids import parse_id

JWT_SECRET = "a-secret-of-at-least-thirty-two-bytes"
WORKER_TOKEN = "worker-token-8f3a"
ADMIN_TOKEN = "admin-token-77c1"
READ_ONLY_TOKEN = "reader-token-30ab"
CREDENTIALS = (
    *("--read-only-token", READ_ONLY_TOKEN),
    *("--api-keys", "acme-key-51d0:acme,acme-reader-90be:acme:ro,globex-key-2c47:globex:rw"),
    *("--jwt-secret", JWT_SECRET, "--worker-token", WORKER_TOKEN, "--admin-token", ADMIN_TOKEN),
)


def token_of(tenant, secret=JWT_SECRET, **claims):
    return jwt.encode({"sub": tenant, "exp": time.time() + 600, **claims}, secret)


class Api:
    """Plain HTTP with one token. A call says which status it expects, and gives the body."""

    def __init__(self, http, base, token):
        self._http = http
        self.base = base
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

    def request(self, method, path, headers=None, **options):
        headers = self.headers | (headers or {})
        return self._http.request(method, f"{self.base}/api/v1{path}", headers=headers, **options)

    def get(self, path, expected=200, /, **params):
        return _body(self.request("GET", path, params=params), expected)

    def post(self, path, status, /, **body):
        return _body(self.request("POST", path, json=body), status)


def _body(response, status):
    assert response.status_code == status, response.text
    return response.json() if response.content else None


class Served:
    def __init__(self, project, *flags, **settings):
        self.project = project
        self.app = project.app
        self.process = project.start("serve", "--port", 0, *flags, **settings)
        self.process.await_log("Listening on")
        self.base = re.search(r"http://127\.0\.0\.1:\d+", self.process.log)[0]
        self.port = httpx.URL(self.base).port
        self.http = httpx.Client(timeout=60, trust_env=False, verify=False)
        self.worker = self.api(WORKER_TOKEN)
        self.admin = self.api(ADMIN_TOKEN)

    def api(self, token):
        return Api(self.http, self.base, token)

    def get(self, path, **options):
        return self.http.get(self.base + path, **options)


class Tenant(Api):
    """A tenant and a queue that no other test uses."""

    def __init__(self, served, name=None):
        self.name = name or f"tenant-{uuid.uuid4().hex[:8]}"
        self.queue = f"queue-{uuid.uuid4().hex[:8]}"
        self.token = token_of(self.name)
        self.served = served
        self.worker = served.worker
        super().__init__(served.http, served.base, self.token)

    def official(self):
        return QueueFlow(self.base, self.token, worker_token=WORKER_TOKEN)

    def create(self, task="echo", payload=None, **config):
        config = {"queue": self.queue} | config
        return self.post("/jobs", 201, task_name=task, payload=payload, config=config)["job_id"]

    def job(self, job_id):
        return self.get(f"/jobs/{job_id}")

    def info(self, job_id):
        return self.served.app.job(parse_id(job_id))

    def lease(self, **options):
        return self.worker.post(f"/queues/{self.queue}/lease", 200, **options)["jobs"]

    def lease_one(self, **options):
        [leased] = self.lease(wait_secs=30, **options)
        return leased

    def report(self, leased, action, status=204, **body):
        path = f"/jobs/{leased['job']['id']}/{action}"
        return self.worker.post(path, status, **{"lease_token": leased["lease_token"]} | body)

    def dead_letter(self, task="echo", **config):
        job_id = self.create(task, **config)
        self.report(self.lease_one(), "fail", error="no good", retryable=False)
        return job_id
