"""On PGlite, whose clients all share one session."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from oarlock import App
from oarlock.store.database.operation import query
from tests.hosting.tour import take_the_tour
from tests.support import tools
from tests.support.project import Process

pytestmark = pytest.mark.tools


@pytest.fixture(scope="module")
def pglite_url(tmp_path_factory):
    program = tools.node_modules() / ".bin" / "pglite-server"
    # The optimising compiler would spend more time on PGlite than these tests do.
    command = [tools.node(), "--liftoff-only", program, "--port=0", "--max-connections=30"]
    server = Process(command, tmp_path_factory.mktemp("pglite") / "server.log")
    try:
        server.await_log("listening on")
        port = re.search(r'"port":(\d+)', server.log)[1]
        yield f"postgresql://postgres@127.0.0.1:{port}/postgres"
    finally:
        server.close()


def test_everything_works_by_polling(pglite_url, make_project):
    log, _ = take_the_tour(make_project(pglite_url))
    assert "polling takes over" in log


def test_clients_that_talk_at_once_get_their_own_answers(pglite_url):
    app = App(pglite_url, schema="crowded", pool_size=6)

    def round_trip(n):
        job = app.enqueue("t", {"n": n})
        job.cancel()  # the others queue up behind its transaction, and are then let in together
        return job.info().args["n"]

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(round_trip, range(30))) == list(range(30))
    app.close()


def test_no_transaction_arms_the_timeout_that_would_hang_it(pglite_url):
    def timeout_in_force():
        yield query("select 1 from {queue} {lock}")
        return (yield query("select current_setting('idle_in_transaction_session_timeout')"))

    app = App(pglite_url, schema="crowded")
    assert app._database.run(timeout_in_force()) == [("0",)]
    app.close()
