"""One web server for each module, in this process, which serves whatever the current test gives it."""

import pytest
from playwright.sync_api import expect, sync_playwright

from oarlock.server import Server
from tests.server.dashboard.support import Client, Host, Mounted
from tests.support.tools import program

# A page's next refresh happens when the test calls `dueRefresh`, and not before.
HOLD_REFRESHES = """
    const schedule = setTimeout;
    window.setTimeout = (action, delay) =>
        delay === 3000 ? (window.dueRefresh = action) : schedule(action, delay);
"""


@pytest.fixture(scope="module")
def host():
    with Host() as host:
        yield host


@pytest.fixture
def site(host, app):
    return Mounted(host, app)


# Not for the session: while Playwright runs, this thread can start no other event loop.
@pytest.fixture(scope="module")
def tab():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        options = ["--disable-gpu", "--no-proxy-server"]
        tab = playwright.chromium.launch(executable_path=program("chromium"), args=options).new_page()
        tab.add_init_script(HOLD_REFRESHES)
        yield tab


@pytest.fixture
def page(tab):
    """A test fails if a script does, or if the content policy blocks anything."""
    complaints = []
    listeners = {
        "pageerror": lambda error: complaints.append(error),
        "console": lambda line: "Content Security Policy" in line.text and complaints.append(line.text),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 1200, "height": 700})
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    tab.context.clear_cookies()
    assert complaints == []


@pytest.fixture
def serve(host, app):
    """Call with a `Server`'s options. Gives a client of its dashboard."""
    servers = []

    def serve(**options):
        servers.append(Server(app, **options))
        host.application = servers[-1]
        return Client(f"{host.base}/ui")

    yield serve
    for server in servers:
        host.stop(server)
