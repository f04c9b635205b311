"""PostgreSQL crashes, and the network to it fails."""

import signal
import time

import psutil
import psycopg
import pytest

from oarlock import App, DatabaseUnavailable, Retry
from oarlock.store.database.operation import now
from tests.support.helpers import eventually

TASKS = """
@app.task(name="held")
async def held(n: int = 0):
    note("start", n=n)
    try:
        await agate("finish")
    except asyncio.CancelledError:
        note("stopped")
        raise
    note("end", n=n)
    return n

app.task(name="quick")(lambda: None)
"""


def listeners(url):
    with psycopg.connect(url) as connection:
        query = "select pid from pg_stat_activity where datname = current_database() and query ^@ 'listen'"
        return {pid for (pid,) in connection.execute(query)}


def cpu_seconds(worker):
    supervisor = psutil.Process(worker.pid)
    return sum(sum(process.cpu_times()[:2]) for process in [supervisor, *supervisor.children()])


@pytest.mark.slow
def test_outcomes_are_saved_after_an_outage_longer_than_the_lease(fragile, cluster):
    fragile.write(TASKS)
    workers = [fragile.worker("--lease", 5, ready=False) for _ in range(2)]
    for worker in workers:
        worker.await_log("is ready")
    jobs = [fragile.app.enqueue("held", {"n": n}, retry=Retry(attempts=1)) for n in range(10)]
    fragile.await_notes("start", 10)
    cluster.stop("immediate")
    fragile.open_gate("finish")
    fragile.await_notes("end", 10)
    with pytest.raises(DatabaseUnavailable):
        fragile.app.enqueue("quick")
    spent = cpu_seconds(workers[0])
    time.sleep(6)
    assert cpu_seconds(workers[0]) - spent < 1.5
    cluster.start()
    assert [job.result(30) for job in jobs] == list(range(10))
    assert len(fragile.notes("start")) == 10
    eventually(lambda: len(listeners(fragile.url)) >= 2)
    assert [worker.log.count("is ready") for worker in workers] == [1, 1]
    assert not any("Traceback" in worker.log for worker in workers)


@pytest.mark.slow
def test_recovery_resumes_after_a_crash_of_the_server(fragile, cluster):
    fragile.write(TASKS)
    app = fragile.app
    doomed = fragile.worker("--lease", 1, "--concurrency", 250)
    app.enqueue_many(app.bind("held", {"n": n}) for n in range(250))
    fragile.await_notes("start", 250)
    doomed.signal_group(signal.SIGKILL)
    fragile.open_gate("finish")
    fragile.worker("--lease", 2).await_log("stopped renewing its lease")
    cluster.restart("immediate")
    eventually(lambda: app.jobs.count(state="completed") == 250)


@pytest.mark.slow
def test_a_claim_whose_answer_is_lost_strands_no_job(fragile, proxy):
    fragile.write(TASKS)
    fragile.open_gate("finish")
    job = fragile.app.enqueue("held", {"n": 7}, retry=Retry(attempts=1))
    dropped = proxy.drop_reply_to(b'["default","held",')
    fragile.worker(url=proxy.url)
    assert job.result(30) == 7
    assert dropped.is_set()
    with psycopg.connect(fragile.url) as connection:
        assert connection.execute("select claim, attempts from oarlock.history").fetchall() == [(2, 1)]


@pytest.mark.slow
def test_an_outcome_whose_answer_is_lost_is_saved_once(fragile, proxy):
    fragile.write(TASKS + '\napp.task(name="marked")(lambda: "the-result")')
    dropped = proxy.drop_reply_to(b"the-result")
    job = fragile.app.enqueue("marked")
    assert fragile.worker("--drain", url=proxy.url, ready=False).wait() == 0
    assert (dropped.is_set(), job.result(0), job.info().attempts) == (True, "the-result", 1)


@pytest.mark.slow
def test_a_worker_that_is_cut_off_stops_its_jobs_and_carries_on_afterwards(fragile, proxy):
    fragile.write(TASKS)
    worker = fragile.worker("--lease", 2, url=proxy.url)
    [deaf] = eventually(lambda: listeners(fragile.url))
    job = fragile.app.enqueue("held", retry=Retry(attempts=1))
    fragile.await_notes("start")
    proxy.go_silent()
    fragile.await_notes("stopped")
    during = fragile.app.enqueue("quick")
    fragile.open_gate("finish")
    proxy.recover()
    worker.await_log("Wake-ups are back")
    assert listeners(fragile.url) - {deaf}
    during.result(60)
    job.result(60)
    assert job.info().errors == []


@pytest.mark.slow
def test_sigterm_ends_a_worker_whose_database_has_gone_silent(fragile, proxy):
    fragile.write(TASKS)
    worker = fragile.worker("--grace", 0.5, url=proxy.url)
    fragile.app.enqueue("held")
    fragile.await_notes("start")
    proxy.go_silent()
    worker.signal(signal.SIGTERM)
    assert worker.wait(20) == 0
    assert "its lease runs out" in worker.log


@pytest.mark.slow
async def test_draining_over_a_slow_network_with_a_schedule_always_ends(fragile, proxy):
    proxy.latency = 0.006
    app = App(proxy.url)
    task = app.task(name="t")(lambda: None)
    app.schedule("often", "* * * * * *", app.task(name="tick")(lambda: None))
    for _ in range(10):
        job = await task.aenqueue()
        await app.worker(drain=True).run()
        assert job.info().state == "completed"
    assert app.jobs.count(task="tick", state="completed") == app.jobs.count(task="tick") > 0
    app.close()


def test_a_call_gives_up_on_a_silent_server_and_the_next_one_reconnects(proxy):
    app = App(proxy.url)
    app.enqueue("t")
    proxy.go_silent()
    with pytest.raises(DatabaseUnavailable, match="did not answer"):
        app._database.run(now(), timeout=0.3)
    proxy.recover()
    assert app.jobs.count() == 1
    app.close()


@pytest.mark.slow
def test_a_producer_does_not_notice_a_restart_between_its_calls(fragile, cluster):
    first = fragile.app.enqueue("t")
    cluster.restart("immediate")
    assert fragile.app.enqueue("t").id > first.id
