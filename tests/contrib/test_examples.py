"""The two example services, run as their READMEs say, with the worker killed in the middle of a job.

Each is killed on one database, and runs its own tests on the other.
"""

import re
import signal
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from uuid import uuid4

import httpx
import pytest
from psycopg.conninfo import conninfo_to_dict

from oarlock import App
from tests.support.cluster import free_port
from tests.support.helpers import eventually
from tests.support.tools import newest_python

EXAMPLES = Path(__file__).parents[2] / "examples"
OWN_TESTS = ("-m", "pytest", "-p", "pytest_oarlock")


def answer(client, path):
    with suppress(httpx.TransportError):
        return client.get(path)


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
@pytest.mark.slow
def test_the_payment_service_charges_once_across_a_kill(checkout, url, app):
    service = checkout(EXAMPLES / "fastapi_payments", DATABASE_URL=url, ADMIN_PASSWORD="secret")
    web = service.start("-m", "uvicorn", "web:api", "--port=0")
    work = ("-m", "oarlock", "worker", "tasks:app", "--lease=1")
    doomed = service.start(*work, PROVIDER_SECONDS="600")
    web.await_log("Uvicorn running on")
    with httpx.Client(base_url=re.search(r"http://127\S+", web.log)[0], timeout=30) as client:
        path = f"/payments/{uuid4()}"
        assert client.put(path, json={"customer": "c1", "cents": 500}).status_code == 202
        doomed.await_log("The provider has charge ch_1")
        doomed.signal_group(signal.SIGKILL)
        assert client.get(path).json()["status"] == "pending"

        service.start(*work, PROVIDER_SECONDS="0")
        [job] = eventually(lambda: app.jobs.list(task="tasks.settle", state="completed"), timeout=60)
        assert job.crashes >= 1
        assert client.get(path).json() == {"customer": "c1", "cents": 500, "status": "paid", "detail": "ch_1"}

        assert client.get("/jobs/", auth=("admin", "wrong"), follow_redirects=True).status_code == 401
        page = client.get("/login", auth=("admin", "secret"), follow_redirects=True)
        assert (page.status_code, page.url.path[:6]) == (200, "/jobs/")
        wanted = client.get("/jobs/failures?queue=pay", follow_redirects=False).headers["location"]
        for login, target in (wanted, "/jobs/failures?queue=pay"), ("/login?next=//elsewhere", "/jobs/"):
            assert (
                client.get(login, auth=("admin", "secret"), follow_redirects=False).headers["location"]
                == target
            )
    with closing(sqlite3.connect(service.folder / "provider.db")) as ledger:
        assert ledger.execute("select customer, cents from charge").fetchall() == [("c1", 500)]


@pytest.mark.slow
def test_the_payment_services_own_tests_pass(checkout, postgres_url):
    service = checkout(EXAMPLES / "fastapi_payments", TEST_DATABASE_URL=postgres_url)
    assert "3 passed" in service.run(*OWN_TESTS, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


@pytest.mark.tools
def test_the_mailing_site_sends_each_mail_once_across_a_kill(checkout, postgres_url):
    names = {"dbname": "PGDATABASE"}
    env = {
        names.get(name, f"PG{name.upper()}"): value for name, value in conninfo_to_dict(postgres_url).items()
    }
    site, port = checkout(EXAMPLES / "django_mailings", newest_python(), **env), free_port()
    site.run("manage.py", "migrate")
    site.start("manage.py", "runserver", "--noreload", port)
    work = ("manage.py", "oarlock", "worker", "--lease=1")
    doomed = site.start(*work, SECONDS_BETWEEN_MAILS="600")
    account = ("--no-input", "--username=admin", "--email=admin@example.com")
    site.run("manage.py", "createsuperuser", *account, DJANGO_SUPERUSER_PASSWORD="secret")

    with httpx.Client(base_url=f"http://127.0.0.1:{port}", follow_redirects=True, timeout=30) as client:

        def submit(page, **fields):
            return client.post(page, data=fields | {"csrfmiddlewaretoken": client.cookies["csrftoken"]})

        login = eventually(lambda: answer(client, "/jobs/"))
        assert login.url.path == "/admin/login/"
        dashboard = submit(login.url, username="admin", password="secret", next="/jobs/")
        assert (dashboard.status_code, dashboard.url.path[:6]) == (200, "/jobs/")

        addresses = [f"{name}@example.com" for name in "abc"]
        page = submit("/", subject="News", body="Hello", recipients="\r\n".join(addresses)).url
        eventually(lambda: "a@example.com: sent" in client.get(page).text)
        doomed.signal_group(signal.SIGKILL)
        assert "News: Running" in client.get(page).text

        heir = site.start(*work, SECONDS_BETWEEN_MAILS="0")
        eventually(lambda: "News: Successful" in client.get(page).text, timeout=60)
    assert re.findall(r"^To: (\S+)", doomed.log + heir.log, re.MULTILINE) == addresses
    with closing(App(postgres_url)) as app:
        assert app.jobs.list(task="mailings.tasks.send_mailing")[0].crashes >= 1


@pytest.mark.tools
def test_the_mailing_sites_own_tests_pass(checkout, monkeypatch):
    monkeypatch.delenv("PGDATABASE", raising=False)
    site = checkout(EXAMPLES / "django_mailings", newest_python())
    assert "Ran 3 tests" in site.run("manage.py", "test")
