"""Who may see and change what."""

import re
import time

import jwt
import pytest
from starlette.routing import Mount, Router

import oarlock
from oarlock import App, ConfigurationError, Retry, Workflow
from oarlock.server import Dashboard, Viewer
from oarlock.server.dashboard.http import MAX_FORM_BYTES
from oarlock.server.dashboard.pages import ROUTES
from tests.server.api.support import JWT_SECRET, Api, token_of
from tests.server.dashboard.support import (
    Client,
    Form,
    Mounted,
    drain,
    hidden_fields,
    one_of_everything,
    section,
    sign_in,
    words,
)
from tests.support.helpers import advance_clock, sql

CHANGES = [route.pattern.pattern.replace("([0-9]{1,18})", "1") for route in ROUTES if route.method == "POST"]


@pytest.fixture
def lone_app(sqlite_url):
    app = App(sqlite_url)
    yield app
    app.close()


def test_a_tenant_sees_and_changes_nothing_of_another(app, site):
    paths = one_of_everything(app, "confidential", tenant="globex")
    app.queues.configure("confidential", priority=1)
    before = app.jobs.list(), app.schedules.list()
    for path in paths:
        assert "confidential" in site.get(path) or path.startswith("/tenant/erase"), path
    site.viewer = Viewer("eve", tenant="acme")
    for path in [
        *paths,
        "/?tenant=globex",
        "/jobs?tenant=globex",
        "/failures?tenant=globex",
        "/limits?tenant=globex",
    ]:
        response = site.http.get(site.base + path)
        if re.search(r"/\d+(/edit)?$|^/workers|^/limit\?|^/tenant", path):
            assert response.status_code in (403, 404), path
        if "confidential" not in path and path not in (
            "/enqueue",
            "/schedules/new",
        ):  # which list workers' tasks
            assert "confidential" not in response.text, path
    for path in CHANGES:
        if "/1/" in path:
            site.post(path, 404, name="x")
    bulk = {"action": "delete", "failed": " ".join(map(str, range(1, 20))), "shown_at": time.time() + 60}
    assert "Deleted 0 jobs" in site.post("/bulk", tenant="globex", **bulk)
    for path in ("/limit", "/limit/reset", "/limit/pause", "/limit/resume", "/queue?name=confidential"):
        site.post(path, 403, name="confidential", concurrency=9)
    site.post("/tenant/erase", 403, name="globex", confirmation="globex")
    assert (app.jobs.list(), app.schedules.list()) == before

    site.post("/enqueue", task="mine", tenant="globex", anyway=1)
    site.post("/schedules/new", name="mine", rule="@daily", task="mine", tenant="globex", anyway=1)
    site.post("/queue/pause", name="confidential")
    assert app.jobs.list(task="mine")[0].tenant == app.schedules.list()[0].tenant == "acme"
    assert [
        (queue.paused, queue.paused_tenants) for queue in app.queues.list() if queue.name == "confidential"
    ] == [(False, ["acme"])]


@pytest.mark.slow
def test_every_change_needs_the_right_to_write_and_a_form_of_ours(host, lone_app):
    site = Mounted(host, lone_app)
    job = lone_app.enqueue("echo")
    token = hidden_fields(site.get("/enqueue"))["csrf"]
    others = hidden_fields(Client(site.base).get("/enqueue"))["csrf"]
    for path in CHANGES:
        for csrf in ("", "é", others):
            assert "not from this session" in site.post(path, 403, csrf=csrf)
        elsewhere = site.http.post(
            site.base + path, data={"csrf": token}, headers={"Sec-Fetch-Site": "cross-site"}
        )
        assert elsewhere.status_code == 403
    site.viewer = Viewer("ada", read_only=True)
    for path in CHANGES:
        assert "read-only" in site.post(path, 403)
    assert 'method="post"' not in site.get(f"/jobs/{job.id}") + site.get("/queues")
    assert job.info().state == "ready"


def test_every_answer_has_a_strict_policy_and_the_right_type(host, lone_app):
    site = Mounted(host, lone_app)
    types = {"/": "text/html", "/nothing": "text/html", "/static/../site.py": "text/html"}
    types |= {"/static/dashboard.css": "text/css", "/static/dashboard.js": "text/javascript"}
    for path, media_type in types.items():
        headers = site.http.get(site.base + path.replace("..", "%2e%2e")).headers
        assert headers["content-type"].startswith(media_type)
        assert headers["x-content-type-options"] == "nosniff"
        policy = headers["content-security-policy"]
        assert policy.startswith("default-src 'none'")
        assert set(re.findall(r" ('[^']*'|\S*[:*]\S*)", policy)) == {"'none'", "'self'"}


def test_bad_input_gets_its_cause(app, site):
    for path, cause in {
        "/jobs?state=lost": "must be one of",
        "/jobs?since=yesterday": "a time such as",
        "/jobs?queue=%00": "control characters",
        "/jobs?before=99999999999999999999": "whole number",
        "/jobs?id=x": "not a job's id",
        "/?period=year": "must be one of",
        "/queue": "must be given",
        "/bulk?action=delete": "a state that it applies to",
    }.items():
        assert cause in words(site.get(path, 400)), path
    assert "a JSON object" in site.post("/enqueue", 400, task="echo", args="[1]")
    assert "must be JSON" in site.post("/enqueue", 400, task="echo", args="[" * 100_000)
    assert "over the limit" in site.post("/enqueue", 413, task="echo", args="x" * MAX_FORM_BYTES)
    assert "confirmed first" in site.post("/bulk", 400, action="delete", state="ready")
    assert app.jobs.count() == 0


def test_without_its_database_a_page_says_so_and_names_no_file(host, tmp_path):
    page = Mounted(host, App(f"sqlite:///{tmp_path}/jobs.db", migrate=False)).get("/", 503)
    assert "The database is unavailable" in page
    assert tmp_path.name not in page


def test_secret_arguments_are_hidden_where_the_tasks_code_is_not(app, url, host):
    @app.task(name="charge", secret=["card"], retry=Retry(attempts=1))
    def charge(card, cents):
        oarlock.current().step("look up", str, card)
        raise ValueError(f"{card} was declined")

    card = "4242-" * 3
    flow = Workflow("order")
    flow.add("pay", charge.bind(card, 100))
    job, workflow = charge.enqueue(card, 100), app.start(flow)
    schedule = app.schedules.create("monthly", "@monthly", charge.bind(card, 100))
    drain(app)
    without_code = App(url)
    site = Mounted(host, without_code)
    paths = [
        f"/jobs/{job.id}",
        f"/jobs/{workflow.id}?plain=1",
        f"/workflows/{workflow.id}",
        f"/schedules/{schedule.id}",
    ]
    for path in [*paths, "/jobs", "/failures", "/workflows", "/bulk?action=retry&state=failed"]:
        page = site.get(path)
        assert "[secret]" in page, path
        assert card not in page, path
    without_code.close()


@pytest.mark.slow
def test_the_servers_credentials(serve, app):
    client = serve(admin_token="admin", worker_token="worker", api_keys=["key:acme"], jwt_secret=JWT_SECRET)
    app.enqueue("theirs", tenant="globex")
    assert "Sign in to Oarlock" in client.get("/jobs")
    assert "worker token" in sign_in(client, "worker", 403)
    client.post("/login", 403, token="admin", csrf="")

    def bearer(token):
        return Client(client.base, Authorization=f"Bearer {token}")

    bearer("worker").get("/jobs", 401)
    bearer("wrong").get("/jobs", 401)
    assert [len(bearer(token).job_ids()) for token in ("admin", "key", token_of("globex"))] == [1, 0, 1]
    bearer("key").post("/enqueue", task="by header", csrf="")
    bearer(token_of("acme", scope="read")).post("/enqueue", 403, task="refused")
    assert [job.task for job in app.jobs.list(tenant="acme")] == ["by header"]

    for target in ("//other", "/../other", "/\\other", "https:other"):
        assert "<title>Overview" in sign_in(client, "admin", to=target)
    client.post("/enqueue", 403, task="forged", csrf="")
    assert "admin" not in client.http.cookies["oarlock_session"]
    sign_in(client, token_of("acme", exp=time.time() + 100))
    session = jwt.decode(client.http.cookies["oarlock_session"], options={"verify_signature": False})
    assert session["exp"] < time.time() + 200


@pytest.mark.slow
def test_a_session_is_good_on_other_servers_until_the_credentials_change(serve):
    client = serve(api_keys=["key:acme"], max_waiting_jobs=1)
    sign_in(client, "key")
    client.post("/enqueue", task="first")
    assert "quota of 1 waiting" in client.post("/enqueue", 429, task="second")
    serve(api_keys=["key:acme"])
    assert client.job_ids() == [1]
    serve(api_keys=["new-key:acme"])
    assert "Sign in to Oarlock" in client.get("/jobs")


@pytest.mark.slow
def test_signing_out_ends_the_session_on_every_server(serve, app):
    client, job = serve(admin_token="admin"), app.enqueue("echo")
    other_browser = Client(client.base)
    sign_in(other_browser, "admin")
    sign_in(client, "admin")
    copy = Client(client.base)
    copy.http.cookies = client.http.cookies
    cancel = copy.form(f"/jobs/{job.id}", "Cancel job")
    client.form("/", "Sign out").send()
    for _ in range(2):
        assert "Sign in to Oarlock" in copy.get("/jobs")
        assert "Sign in to Oarlock" in cancel.send()
        assert other_browser.job_ids() == [job.id]
        serve(admin_token="admin")
    assert job.info().state == "ready"


@pytest.mark.slow
def test_error_pages_can_sign_out(serve):
    client = serve(api_keys=["key:acme"], max_waiting_jobs=1)
    sign_in(client, "key")
    client.post("/enqueue", task="first")
    assert "Sign out" in client.post("/jobs/1/replay", 429)
    assert "Sign in to Oarlock" in Form(client, client.get("/nothing", 404), "Sign out").send()


@pytest.mark.slow
def test_the_read_only_token_sees_every_tenant_and_changes_nothing(serve, app):
    client = serve(read_only_token="reader")
    jobs = [app.enqueue("echo", tenant=tenant) for tenant in ("acme", "globex", None)]
    sign_in(client, "reader")
    assert client.job_ids() == [job.id for job in reversed(jobs)]
    client.get("/workers")
    for path in CHANGES:
        assert "read-only" in client.post(path, 403)


@pytest.mark.slow
def test_who_changed_what_is_on_record(serve, app, host):
    client = serve(admin_token="admin", api_keys=["other:globex", "key:acme"])
    job = app.enqueue("echo", tenant="acme", retention=365 * 86400)  # or the server may prune it below
    bystander = app.enqueue("echo", tenant="acme", delay=60)
    tenant = Client(client.base)
    sign_in(client, "admin")
    sign_in(tenant, "key")
    client.form("/bulk", "Cancel 1 job", action="cancel", state="ready").send()
    tenant.form(f"/jobs/{job.id}", "Retry").send()
    stale = client.form(f"/jobs/{job.id}", "Cancel job")
    api = Api(tenant.http, host.base, "key")
    api.post(f"/jobs/{job.id}/signal", 204, name="go")
    api.post(f"/jobs/{job.id}/cancel", 204)
    assert "already ended" in stale.says()

    def changes(viewer):
        return re.sub(r" (just now|[\d.]+ s ago)", ";", section(viewer.get(f"/jobs/{job.id}"), "changes"))

    key = "acme (API key 2)"
    by_tenant = f"Changes Cancelled by {key}; Sent the signal “go” by {key}; Retried by {key};"
    assert changes(client) == f"{by_tenant} Cancelled by admin;"
    assert changes(tenant) == f"{by_tenant} Cancelled by an operator;"
    assert 'id="changes"' not in client.get(f"/jobs/{bystander.id}")
    assert [viewer.get("/changes").count('<td class="lead">') for viewer in (client, tenant)] == [4, 3]
    assert "Cancelled 1 job.admin" in words(client.get("/changes"))

    advance_clock(app, 91 * 86400)
    client.form(f"/jobs/{job.id}", "Yes, delete").send()
    assert sql(app, "select action from {audit_entry} order by id") == [
        ("deleted",),
        (f"Deleted job {job.id}.",),
    ]


@pytest.mark.slow
def test_development_mode_needs_no_login_but_only_on_this_machine(serve):
    client = serve(dev=True)
    assert "<title>Overview" in client.get("/")
    Client(client.base, Host="rebound.example").get("/", 403)
    serve(dev=True, dashboard=False).get("/", 404)


def test_an_applications_own_login(host, lone_app):
    answers = [None]

    async def authorize(scope):
        return answers[0]

    host.application = Router([Mount("/ops", Dashboard(lone_app, authorize=authorize, login_url="/enter"))])
    client = Client(f"{host.base}/ops")
    turned_away = client.http.get(f"{client.base}/jobs?state=failed", follow_redirects=False)
    assert turned_away.headers["location"] == "/enter?next=%2Fops%2Fjobs%3Fstate%3Dfailed"
    answers[0] = "ada"
    client.get("/", 500)
    answers[0] = Viewer("ada")
    assert "<title>Overview" in client.get("/")
    with pytest.raises(ConfigurationError):
        Viewer("ada", tenant="")


DJANGO_SITE = """
import django
from django.conf import settings

settings.configure(
    SECRET_KEY="for this test", ALLOWED_HOSTS=["*"], ROOT_URLCONF="shop",
    DATABASES={"default": {
        "ENGINE": "django.db.backends.sqlite3", "NAME": HERE / "oarlock.db",
        "ATOMIC_REQUESTS": True, "OPTIONS": {"transaction_mode": "IMMEDIATE"},
    }},
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes"],
    SESSION_ENGINE="django.contrib.sessions.backends.signed_cookies",
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
    ],
)
django.setup()

from django.contrib.auth import login, models
from django.core.asgi import get_asgi_application
from django.core.management import call_command
from django.http import HttpResponse
from django.urls import path
from oarlock.server import Dashboard, Viewer

def enter(request):
    if "as" in request.GET:
        login(request, models.User.objects.create(username=request.GET["as"], is_staff=True))
    return HttpResponse("the shop's login")

def staff_only(request):
    return Viewer(request.user.username) if request.user.is_staff else None

dashboard = Dashboard(app, authorize=staff_only, login_url="/enter")
urlpatterns = [path("enter", enter), path("ops/", dashboard.django_urls)]

def main():
    import uvicorn
    call_command("migrate", verbosity=0)
    uvicorn.run(get_asgi_application(), port=0, lifespan="off")
"""


@pytest.mark.slow
def test_behind_djangos_login_under_asgi(make_project):
    project = make_project("sqlite:///oarlock.db")
    project.write(DJANGO_SITE, "shop")
    process = project.start(python=["-c", "import shop; shop.main()"])
    process.await_log("Uvicorn running")
    base = re.search(r"http://127\.0\.0\.1:\d+", process.log)[0]
    client = Client(f"{base}/ops")
    assert client.get("/jobs") == "the shop's login"
    client.http.get(f"{base}/enter?as=grace")
    assert "grace" in client.get("/")
    client.post("/enqueue", 403, task="echo", csrf="")
    assert "Enqueued job 1" in client.post("/enqueue", task="echo")
    assert "Enqueued job 1" not in client.get("/jobs/1")
