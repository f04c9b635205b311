"""graphile-worker's producers with Oarlock's workers, and the step from the one installation to the other."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from oarlock import App, ConfigurationError, Limit, Retry
from oarlock.importers.importer import name_or_digest
from oarlock.store.reports import rollups
from tests.importers.support import await_a_blocked_session, contents, execute, invoke, node, report
from tests.support.helpers import advance_clock, aeventually, drain, sql

PRODUCE = """
import { makeWorkerUtils } from "graphile-worker";

const utils = await makeWorkerUtils({ connectionString: process.env.DATABASE_URL });
await utils.addJob("note", { word: "last" }, { priority: 5 });
await utils.addJobs([{ identifier: "note", payload: { word: "first" }, priority: -5 }]);
const [done, doomed, moved] = await Promise.all(["done", "doomed", "middle"].map(
  (word) => utils.addJob("note", { word }, { runAt: new Date("2090-01-01") })));
await utils.completeJobs([done.id]);
await utils.permanentlyFailJobs([doomed.id], "no");
await utils.rescheduleJobs([moved.id], { runAt: new Date() });
await utils.release();
console.log(JSON.stringify([done.id, doomed.id]));
"""


@pytest.fixture
def app(postgres_url):
    report("compat", "graphile", "--database", postgres_url)
    with closing(App(postgres_url)) as app:
        yield app


def add_job(url, arguments):
    return execute(url, f"select id from graphile_worker.add_job({arguments})")[0][0]


@pytest.mark.tools
def test_the_node_library_and_a_trigger_feed_python_tasks(app, postgres_url):
    words = []
    app.task(name="note")(lambda word: words.append(word))
    app.task(name="list")(lambda payload: payload)
    done, doomed = map(int, node(PRODUCE, postgres_url))
    execute(
        postgres_url,
        """
        create table orders (id integer);
        create function tell() returns trigger language plpgsql as $$ begin
            perform graphile_worker.add_job('list', json_build_array(new.id), job_key := 'orders');
            return new;
        end $$;
        create trigger tell after insert on orders for each row execute function tell();
        insert into orders values (1), (2), (3)""",
    )
    drain(app, concurrency=1)
    assert words == ["first", "middle", "last"]
    assert [job.result for job in app.jobs.list(task="list")] == [[1, 2, 3]]
    assert [app.job(done).state, app.job(doomed).state] == ["completed", "failed"]
    assert execute(postgres_url, "select id, last_error from graphile_worker.jobs") == [(doomed, "no")]


@pytest.mark.slow
def test_backoff_serial_queues_and_keys_under_a_real_worker(app, postgres_url):
    @app.task(name="flaky")
    def flaky(replaced=False):
        if replaced:
            add_job(postgres_url, "'nobody', job_key => 'k'")
        raise ValueError("no")

    retried = add_job(postgres_url, "'flaky', queue_name => 'q', max_attempts => 3")
    replaced = add_job(postgres_url, """'flaky', '{"replaced": true}', job_key => 'k'""")
    assert app.job(retried).limits == [Limit("queue:q", concurrency=1)]
    for attempt in (1, 2):
        drain(app)
        job = app.job(retried)
        assert (job.run_at - job.errors[-1].at).total_seconds() == pytest.approx(math.e**attempt, abs=1)
        advance_clock(app, 60)
    drain(app)
    assert (app.job(retried).state, app.job(retried).attempts) == ("failed", 3)
    assert app.job(retried).retry._delay_after(24) == pytest.approx(math.e**10)
    assert (app.job(replaced).state, len(app.job(replaced).errors)) == ("failed", 1)

    execute(
        postgres_url, f"select graphile_worker.reschedule_jobs('{{{retried}}}', now(), max_attempts => 4)"
    )
    execute(postgres_url, "select graphile_worker.remove_job('k')")
    drain(app)
    assert [error.attempt for error in app.job(retried).errors] == [1, 2, 3, 4]
    assert sql(app, "select key from {job_key}") == []


@pytest.mark.slow
async def test_items_that_many_add_to_one_key_are_each_worked_once(app, postgres_url):
    worked = []
    app.task(name="gather")(lambda payload: worked.extend(payload))

    def produce(first):
        with psycopg.connect(postgres_url, autocommit=True) as connection:
            for n in range(first, 300, 3):
                connection.execute(f"select graphile_worker.add_job('gather', '[{n}]', job_key => 'k')")

    async with app.worker():
        await asyncio.gather(*(asyncio.to_thread(produce, first) for first in range(3)))
        await aeventually(lambda: app.jobs.count() == app.jobs.count(state="completed"))
    assert sorted(worked) == list(range(300))


def test_ending_a_job_frees_what_waits_for_it(app, postgres_url):
    task = app.task(name="step", limits=[Limit("line", ordered=True)], retry=Retry(attempts=1))(lambda: None)
    head, behind = task.using(delay=3600).enqueue(), task.enqueue()
    drain(app)
    assert behind.info().state == "blocked"
    execute(postgres_url, f"select graphile_worker.complete_jobs('{{{head.id}}}')")
    drain(app)
    assert behind.info().state == "completed"


def test_a_cancelled_job_does_not_absorb_a_new_one_with_its_key(app, postgres_url):
    app.task(name="a")(lambda: None)
    cancelled = add_job(postgres_url, "'a', job_key => 'k'")
    execute(postgres_url, "select oarlock.cancel(key => 'k')")
    new = add_job(postgres_url, "'a', job_key => 'k', job_key_mode => 'unsafe_dedupe'")
    assert execute(postgres_url, "select id from graphile_worker.jobs") == [(new,)]
    drain(app)
    assert [app.job(cancelled).state, app.job(new).state] == ["cancelled", "completed"]


def test_a_job_that_stops_running_during_a_call_is_left_to_the_workers(app, postgres_url):
    running, failed = add_job(postgres_url, "'a'"), add_job(postgres_url, "'a'")
    execute(postgres_url, f"select graphile_worker.permanently_fail_jobs('{{{failed}}}')")
    sql(app, "update {job} set state = 'running', lease = 1")
    with ThreadPoolExecutor() as pool, psycopg.connect(postgres_url) as obstacle:
        obstacle.execute("select from oarlock.history for update")
        call = f"select id from graphile_worker.complete_jobs('{{{running}, {failed}}}')"
        completing = pool.submit(execute, postgres_url, call)
        await_a_blocked_session(postgres_url)
        sql(app, "update {job} set state = 'ready', lease = null")
    assert completing.result() == [(failed,)]


def test_each_ending_is_counted_once(app, postgres_url):
    done, failed, exhausted, _ = (add_job(postgres_url, f"'a', job_key => '{key}'") for key in "abcd")
    for call in 2 * [
        f"complete_jobs('{{{done}}}')",
        f"permanently_fail_jobs('{{{failed}}}')",
        f"reschedule_jobs('{{{exhausted}}}', attempts => 25)",
        "remove_job('d')",
    ]:
        execute(postgres_url, f"select graphile_worker.{call}")
    app._database.run(rollups.save({}, {}))
    assert app._database.run(rollups.totals()) == {"default": {"completed": 1, "failed": 2, "cancelled": 1}}


def test_no_call_reads_the_backlog(app, postgres_url):
    calls = """
        select graphile_worker.add_job('a', job_key => 'k', job_key_mode => mode)
        from unnest('{replace,replace,unsafe_dedupe}'::text[]) mode;
        select graphile_worker.permanently_fail_jobs(array[id]),
            graphile_worker.reschedule_jobs(array[id], attempts => 0),
            graphile_worker.remove_job('k'), graphile_worker.complete_jobs(array[id])
        from graphile_worker.add_job('a', job_key => 'k')"""
    read = "select sum(seq_tup_read + idx_tup_fetch) from pg_stat_xact_user_tables"
    with psycopg.connect(postgres_url) as connection:
        connection.execute(calls)  # its plans are made while the tables are empty
        connection.commit()
        app.enqueue_many(app.bind(task, key=f"{task} {n}") for task in ("waits", "fails") for n in range(500))
        app.jobs.fail_unknown(task="fails")
        [(before,)] = connection.execute(read)
        connection.execute(calls)
        [(after,)] = connection.execute(read)
    assert 0 < after - before < 400


def test_a_key_that_oarlock_cannot_hold_still_names_one_job(app, postgres_url):
    for key in ("E'a\\nb'", "repeat('€', 512)", "' '"):
        first = add_job(postgres_url, f"'a', job_key => {key}")
        assert add_job(postgres_url, f"'a', job_key => {key}") == first
        assert execute(postgres_url, f"select id from graphile_worker.remove_job({key})") == [(first,)]


def test_an_import_and_add_job_store_a_key_alike(app, postgres_url):
    for key in ("plain", "a\nb", "\x85", " ", "€" * 341, "€" * 342):
        job_id = add_job(postgres_url, f"'a', job_key => '{key}'")
        assert app.job(job_id).key == name_or_digest(key)


def test_a_dry_run_writes_nothing_and_other_places_are_refused(postgres_url, sqlite_url):
    assert "dry run" in invoke("compat", "graphile", "--database", postgres_url, "--dry-run").stdout
    assert execute(postgres_url, "select nspname from pg_namespace where nspname ~ 'oarlock|graphile'") == []
    execute(postgres_url, "create schema graphile_worker; create table graphile_worker.jobs ()")
    with pytest.raises(ConfigurationError, match="holds tables"):
        invoke("compat", "graphile", "--database", postgres_url, "--replace")
    with pytest.raises(ConfigurationError, match="PostgreSQL"):
        invoke("compat", "graphile", "--database", sqlite_url)


@pytest.mark.tools
def test_a_real_installation_is_replaced_only_on_request_after_an_import(graphile_url):
    url = graphile_url
    compat = ["compat", "graphile", "--database", url]
    execute(url, "create view backlog as select count(*) from graphile_worker.jobs")
    before = contents(url, "graphile_worker")
    with pytest.raises(ConfigurationError, match="oarlock import graphile"):
        invoke(*compat, "--replace")
    report("import", "graphile", "--from", url, "--database", url)
    with pytest.raises(ConfigurationError, match="give --replace"):
        invoke(*compat)
    assert "public.backlog" in str(report(*compat, "--replace", "--dry-run")["notes"])
    assert contents(url, "graphile_worker") == before

    with psycopg.connect(url) as producer, ThreadPoolExecutor() as pool:
        producer.execute("select graphile_worker.add_job('late')")
        replacing = pool.submit(report, *compat, "--replace")
        await_a_blocked_session(url)
        producer.commit()
        assert replacing.result()["counts"] == {"already imported": 7, "waiting jobs": 1}
        # This session has the real function's plans in its cache.
        producer.execute("select graphile_worker.add_job('new')")
    assert report(*compat)["counts"] == {"already imported": 8}
    assert add_job(url, "'items', '[4]', job_key => 'list'")
    assert add_job(url, "'later', job_key => E'line\\nbreak'")
    with closing(App(url)) as app:
        assert [app.jobs.count(), app.jobs.count(task="late"), app.jobs.count(task="new")] == [9, 1, 1]
        assert app.jobs.find("list").info().args == {"payload": [1, 2, {"n": 3}, 4]}
    assert execute(url, "select count(*) from graphile_worker_retired._private_jobs") == [(8,)]

    # A fresh Oarlock has no record of the retired jobs, and must not run them again.
    execute(url, "drop schema oarlock cascade")
    assert report(*compat)["counts"] == {}


@pytest.mark.tools
def test_a_producer_that_is_held_up_by_the_replacement_loses_nothing(graphile_url):
    url = graphile_url
    report("import", "graphile", "--from", url, "--database", url)
    with (
        psycopg.connect(url) as first,
        psycopg.connect(url, autocommit=True) as second,
        ThreadPoolExecutor() as pool,
    ):
        for _ in range(10):  # until it has plans that point at the real tables
            second.execute("select graphile_worker.add_job('early')")
        first.execute("select graphile_worker.add_job('early')")
        replacing = pool.submit(report, "compat", "graphile", "--database", url, "--replace")
        await_a_blocked_session(url)
        adding = pool.submit(second.execute, "select graphile_worker.add_job('early')")
        await_a_blocked_session(url, count=2)
        first.commit()
        assert replacing.result()["counts"]["waiting jobs"] == 11
        assert isinstance(adding.exception(), psycopg.Error)
    assert execute(url, "select count(*) from graphile_worker_retired._private_jobs") == [(7 + 11,)]


@pytest.mark.tools
def test_imported_jobs_look_as_they_did(graphile_url):
    url = graphile_url
    report("import", "graphile", "--from", url, "--database", url)
    report("compat", "graphile", "--database", url, "--graphile-schema", "ours")
    view = """
        select queue_name, task_identifier, priority, run_at, attempts, max_attempts, last_error, created_at,
            updated_at, key, revision, flags
        from {}.jobs where isfinite(run_at) and run_at < '9000-01-01' order by id"""
    assert execute(url, view.format("ours")) == execute(url, view.format("graphile_worker"))
    # A job that arrives by either road has the same options.
    execute(url, "select ours.add_job('later', queue_name => 'billing', priority => -5, flags => '{gpu,eu}')")
    with closing(App(url)) as app:
        jobs = app.jobs.list(task="later", queue="billing")
        first, second = [(job.priority, job.retry, job.limits, job.labels) for job in jobs]
        assert first == second


def test_last_error_is_the_message_alone(app, postgres_url):
    @app.task(name="t")
    def task():
        raise ValueError("bank: no")

    raised, failed = add_job(postgres_url, "'t'"), add_job(postgres_url, "'other'")
    drain(app)
    execute(postgres_url, f"select graphile_worker.permanently_fail_jobs(array[{failed}], 'Reason: given')")
    errors = execute(postgres_url, "select id, last_error from graphile_worker.jobs order by id")
    assert errors == [(raised, "bank: no"), (failed, "Reason: given")]


@pytest.mark.slow
@pytest.mark.parametrize("is_async", [False, True])
def test_only_the_failed_items_of_an_array_are_tried_again(app, postgres_url, is_async):
    seen = []

    def each(payload):
        seen.append(payload)
        return [ValueError(item) if item["n"] > len(seen) else None for item in payload]

    async def aeach(payload):
        return each(payload)

    app.task(name="each")(aeach if is_async else each)
    job_id = add_job(postgres_url, """'each', '[{"n": 3}, {"n": 1}, {"n": 2}]', max_attempts => 2""")
    drain(app)
    left = "select payload, attempts from graphile_worker._private_jobs"
    assert execute(postgres_url, left) == [([{"n": 3}, {"n": 2}], 1)]
    advance_clock(app, 10)
    drain(app)
    assert (app.job(job_id).state, execute(postgres_url, left)) == ("failed", [([{"n": 3}], 2)])
    app.jobs.retry(ids=[job_id])
    drain(app)
    assert (app.job(job_id).state, [len(payload) for payload in seen]) == ("completed", [3, 2, 1])


@pytest.mark.parametrize(
    "call", ["permanently_fail_jobs(array[{}])", "reschedule_jobs(array[{}], attempts => 25)"]
)
def test_a_job_that_is_failed_from_sql_gets_one_dead_letter_copy(app, postgres_url, call):
    app.task(name="other")(lambda: None)
    app.queues.configure("default", dead_letter="dead")
    job_id = add_job(postgres_url, """'t', '{"n": 1}'""")
    for _ in range(2):
        execute(postgres_url, f"select graphile_worker.{call.format(job_id)}")
        drain(app)
    [copy] = app.jobs.list(queue="dead")
    assert (copy.task, copy.args, copy.meta["dead_letter_of"]) == ("t", {"n": 1}, job_id)
