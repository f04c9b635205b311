"""A server for the dashboard, a plain client of it, and jobs for it to show."""

import asyncio
import html
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import uvicorn
from starlette.routing import Mount, Router

import oarlock
from oarlock import Limit, Retry, Workflow
from oarlock.server import Dashboard, Viewer, uvicorn_runner
from oarlock.store.access import audit
from oarlock.store.jobs import leases
from tests.support import helpers


class Host:
    def __init__(self):
        self.application = None
        self._listener = uvicorn_runner.listen("127.0.0.1", 0)
        self.base = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        config = uvicorn.Config(self._call, interface="asgi3", lifespan="off", ws="none", log_config=None)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([self._listener],), daemon=True)

    async def _call(self, scope, receive, send):
        await self.application(scope, receive, send)

    def stop(self, server):
        """End the upkeep of a Server that it has served."""
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, server.__aexit__()).result()

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exc_info):
        self._server.should_exit = True
        self._thread.join()


class Client:
    """Keeps cookies, and sends forms as a browser would."""

    def __init__(self, base, **headers):
        self.base = base
        self.http = httpx.Client(
            timeout=60, trust_env=False, verify=False, follow_redirects=True, headers=headers
        )

    def get(self, path, status=200, /, **query):
        return _text(self.http.get(self.base + path, params=query or None), status)

    def post(self, path, status=200, /, **fields):
        if "csrf" not in fields:
            fields["csrf"] = hidden_fields(self.get("/enqueue"))["csrf"]
        return _text(self.http.post(self.base + path, data=fields), status)

    def form(self, path, button, /, **query):
        """The page's form that has this button, as it is now, to be sent later."""
        return Form(self, self.get(path, **query), button)

    def job_ids(self, **filters):
        return [int(each) for each in re.findall(r'<tr id="job-(\d+)"', self.get("/jobs", **filters))]

    def why(self, job):
        return words(re.search(r'id="why".*?</section>', self.get(f"/jobs/{job.id}"), re.DOTALL)[0])


class Form:
    def __init__(self, client, page, button):
        self.client = client
        forms = re.findall(r'<form[^>]* method="post" action="([^"]*)"(.*?)</form>', page, re.DOTALL)
        [(action, self.text)] = [
            each for each in forms if re.search(f'aria-label="{button}"|>{button}</button>', each[1])
        ]
        self.action = str(httpx.URL(client.base).join(html.unescape(action)))
        inputs = re.findall(r'<input[^>]* name="(\w+)" value="([^"]*)"', self.text)
        inputs += re.findall(r'<textarea name="(\w+)"[^>]*>([^<]*)', self.text)
        inputs += re.findall(
            r'<select name="(\w+)"(?:(?!</select>).)*value="([^"]*)" selected', self.text, re.DOTALL
        )
        self.fields = {name: html.unescape(value) for name, value in inputs}

    def send(self, status=200, /, **typed):
        return _text(self.client.http.post(self.action, data=self.fields | typed), status)

    def says(self, **typed):
        """The notice that sending it gives."""
        return words(re.search(r'role="status">(.*?)</p>', self.send(**typed), re.DOTALL)[1])


class Mounted(Client):
    def __init__(self, host, app, **options):
        super().__init__(f"{host.base}/ops")
        self.viewer = Viewer("ada")
        host.application = Router(
            [Mount("/ops", Dashboard(app, authorize=lambda scope: self.viewer, **options))]
        )


def _text(response, status):
    assert response.status_code == status, words(response.text)
    return response.text


def sign_in(client, token, status=200, to=""):
    csrf = hidden_fields(client.get("/login"))["csrf"]
    return client.post(f"/login?next={to}", status, token=token, csrf=csrf)


def section(page, name):
    return words(re.search(f'id="{name}"[^>]*>(.*?)</section>', page, re.DOTALL)[1])


def hidden_fields(page):
    found = re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', page)
    return {name: html.unescape(value) for name, value in found}


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", page)).split())


def drain(app, **options):
    with ThreadPoolExecutor(1) as thread:  # this one may have Playwright's event loop
        thread.submit(helpers.drain, app, **options).result()


def idle_worker(app, tasks=(), queues=None, host="box", concurrency=4):
    """The lease of a worker that claims nothing, and counts as alive for ten minutes."""
    about = leases.About(host=host, pid=4242, queues=queues, tasks=list(tasks), concurrency=concurrency)
    return app._database.run(leases.open_lease("worker", 600, about))


def hold(app, job, lease):
    statement = (
        "update {job} set state = 'running', lease = :lease, attempts = 1, started_at = {now} where id = :id"
    )
    helpers.sql(app, statement, lease=lease, id=job.id)


def declare_tasks(app):
    @app.task(name="echo")
    def echo(value=None):
        oarlock.current().progress(done=3, total=4)
        return value

    @app.task(name="explode", retry=Retry(attempts=1))
    def explode(kind="ValueError", message="no good"):
        raise {"ValueError": ValueError, "KeyError": KeyError}[kind](message)

    @app.task(name="onboard")
    def onboard(name="ada"):
        job = oarlock.current()
        job.step(f"greet {name}", str.upper, name)
        job.gather([job.spawn("child", echo.bind(name))])
        return job.wait_for(f"approve {name}")


def one_of_everything(app, text, tenant):
    """With `text` wherever a user can put any. Gives the path of every page."""
    declare_tasks(app)
    names = {"queue": text, "tenant": tenant}
    done = app.enqueue("echo", {"value": {text: text}}, key=text, labels=[text], group=text, **names)
    failed = app.enqueue("explode", {"message": text}, dead_letter=f"dead {text}", **names)
    retrying = app.enqueue("explode", {"message": text}, retry=Retry(delay=3600), **names)
    durable = app.enqueue("onboard", {"name": text}, **names)
    flow = Workflow(text, context={text: text})
    flow.add("last", app.bind("echo"), after=[flow.add(text, app.bind("explode", {"message": text}))])
    workflow = app.start(flow, tenant=tenant)
    drain(app)
    app.limits.set(text, concurrency=1, tenant=tenant)
    unknown = app.enqueue(text, {text: text}, limits=[Limit(text, concurrency=2)], **names)
    worker = idle_worker(app, [text + "?"], [text], host=text)
    hold(app, held := app.enqueue(text, **names), worker)
    schedule = app.schedules.create(
        text, "0 3 * * *", app.bind(text, {text: text}, queue=text), tenant=tenant
    )
    app.limits.pause(text, tenant=tenant, duration=600)
    app.queues.pause(f"dead {text}", tenant)
    members = app.job_sets.create(text, tenant=tenant)
    app.enqueue(text, job_set=members.id, **names)
    app._database.run(audit.record(audit.Actor(text, tenant), text))
    name = httpx.QueryParams(name=text, tenant=tenant)
    return [
        *(f"/jobs/{job.id}" for job in (done, failed, retrying, durable, unknown, held, members)),
        *(
            "/",
            "/jobs",
            "/failures",
            "/queues",
            "/limits",
            "/workers",
            "/schedules",
            "/workflows",
            "/enqueue",
            "/tenants",
            "/changes",
        ),
        *(f"/queue?{name}", f"/limit?{name}", f"/workers/{worker}", f"/workflows/{workflow.id}"),
        *(f"/schedules/{schedule.id}", f"/schedules/{schedule.id}/edit", "/schedules/new"),
        f"/tenant/erase?{httpx.QueryParams(name=tenant)}",
        f"/schedules/preview?{httpx.QueryParams(rule='@daily', tz=text)}",
        f"/bulk?{httpx.QueryParams(action='delete', state='failed', queue=text)}",
    ]
