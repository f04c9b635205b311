"""`oarlock serve` behind nginx, which ends TLS and takes a prefix off each path."""

import socket
import subprocess

import httpx
import pytest
from playwright.sync_api import expect

from tests.server.api.support import ADMIN_TOKEN, CREDENTIALS, Api, Served
from tests.server.dashboard.browsing import fill, follow, press, says
from tests.support import tools
from tests.support.helpers import eventually

pytestmark = pytest.mark.tools

# The `location` block is the one in docs/server.md.
CONFIGURATION = """
daemon off; master_process off; user OWNER; pid nginx.pid; error_log stderr;
events {}
http {
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    uwsgi_temp_path temp; scgi_temp_path temp;
    server {
        listen 127.0.0.1:OUTER ssl;
        ssl_certificate certificate.pem;
        ssl_certificate_key key.pem;
        location /queue/ {
            proxy_pass http://127.0.0.1:INNER/;
            proxy_set_header X-Forwarded-Proto $scheme;
            proxy_buffering off;
        }
    }
}
"""


@pytest.fixture
def proxied(project, tmp_path):
    """The server, and its address outside the proxy."""
    served = Served(project, *CREDENTIALS, "--root-path", "/queue")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key.pem -out certificate.pem"
    tools.run("openssl", *request.split(), cwd=tmp_path)
    owner = f"{tmp_path.owner()} {tmp_path.group()}"
    configuration = tmp_path / "nginx.conf"
    configuration.write_text(
        CONFIGURATION.replace("OWNER", owner).replace("OUTER", str(port)).replace("INNER", str(served.port))
    )
    with subprocess.Popen([tools.nginx(), "-p", tmp_path, "-c", configuration, "-e", "stderr"]) as nginx:
        try:
            eventually(lambda: nginx.poll() is not None or (tmp_path / "nginx.pid").exists())
            yield served, f"https://127.0.0.1:{port}/queue"
        finally:
            nginx.terminate()


def test_the_dashboard_and_the_api_work_over_https_under_a_prefix(proxied, tab):
    served, base = proxied
    with tab.context.browser.new_context(ignore_https_errors=True) as browser:
        page, answers = browser.new_page(), []
        page.on("response", lambda response: answers.append((response.url, response.status)))
        page.goto(f"{base}/")
        fill(page, token=ADMIN_TOKEN)
        press(page, "Sign in")
        follow(page, "Enqueue")
        fill(page, task="echo")
        press(page, "Enqueue job")
        expect(page).to_have_url(f"{base}/ui/jobs/1")
        served.app.jobs.cancel(ids=[1])
        expect(page.locator("h1 .badge")).to_have_text("cancelled")  # by the live refresh

        cookies = {cookie["name"]: cookie for cookie in browser.cookies()}
        assert cookies.keys() == {"oarlock_browser", "oarlock_session"}
        assert {(each["secure"], each["httpOnly"], each["path"]) for each in cookies.values()} == {
            (True, True, "/queue/ui")
        }
        press(page, "Sign out")
        browser.add_cookies(list(cookies.values()))
        page.goto(f"{base}/ui/jobs")
        says(page, "Sign in")
        assert [each for each in answers if not each[0].startswith(f"{base}/") or each[1] >= 400] == []

    with httpx.Client(verify=False, trust_env=False, timeout=60) as http:
        assert "cancelled" in Api(http, base, ADMIN_TOKEN).request("GET", "/jobs/1/stream").text
        assert http.get(f"{base}/openapi.json").json()["servers"] == [{"url": "/queue"}]
