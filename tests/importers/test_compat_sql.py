"""The same SQL, run against real graphile-worker and against the interface over Oarlock."""

from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from psycopg.rows import dict_row

from tests.importers.support import database, report

pytestmark = pytest.mark.tools

LATER, LATEST = "'2090-01-01T00:00:00Z'", "'2091-01-01T00:00:00Z'"
ALL = "array(select id from $.jobs)"

# Stand-ins for a worker, which could not see a job inside this test's transaction.
START, STUMBLE = "start", "stumble"
WORK = {
    (
        "theirs",
        START,
    ): """
        update theirs._private_jobs set locked_at = now(), locked_by = 'w', attempts = attempts + 1""",
    ("ours", START): """
        update oarlock.job
        set state = 'running', lease = 1, started_at = oarlock.now(), attempts = attempts + 1""",
    ("theirs", STUMBLE): "update theirs._private_jobs set attempts = 2, last_error = 'no'",
    ("ours", STUMBLE): "update oarlock.job set attempts = 2, claim = 2, last_error = 'no'",
}
HOLDERS = {
    "waiting": [],
    "retrying": [STUMBLE],
    "running": [START],
    "failed": [f"permanently_fail_jobs({ALL}, 'gave up')"],
}
FIRST = f"""add_job('a', '[1]', 'q', {LATER}, 5, 'k', 3, array['x', 'y'])"""
ACTIONS = {
    **{
        mode: f"add_job('b', '[2, {{}}]', run_at => {LATEST}, job_key => 'k', job_key_mode => '{mode}')"
        for mode in ("replace", "preserve_run_at", "unsafe_dedupe")
    },
    "replace with an object": """add_job('b', '{"payload": [2]}', job_key => 'k', job_key_mode => null)""",
    "in bulk": f"""add_jobs(array[
        ('b', '[2]', null, {LATEST}, null, 'k', null, null), ('c', null, 'r', null, 2, null, -1, '{{z}}')
    ]::$.job_spec[], true)""",
    "remove": "remove_job('k')",
    "complete": f"complete_jobs({ALL})",
    "fail": f"permanently_fail_jobs({ALL})",
    "reschedule": f"reschedule_jobs({ALL}, {LATEST}, -7)",
    "give more attempts": f"reschedule_jobs({ALL}, max_attempts => 9)",
    "reset attempts": f"reschedule_jobs({ALL}, attempts => 0)",
    "use up attempts": f"reschedule_jobs({ALL}, attempts => 5)",
}
AGAIN = "add_job('d', '[4]', job_key => 'k')"
SCRIPTS = {
    f"{action} on {holder}": [FIRST, *steps, call, AGAIN]
    for holder, steps in HOLDERS.items()
    for action, call in ACTIONS.items()
} | {
    "defaults": ["add_job('a')", "add_job('a', null, null, null, null, null, null, null, null)"],
    "payloads": [
        f"add_job('a', '{payload}', job_key => 'k')"
        for payload in (
            "7",
            '"text"',
            "null",
            " [ ] ",
            "[1.10]",
            "[[2]]",
            r'{"a b": "\u0000"}',
            "[3]",
            "true",
        )
    ],
    "limits of range": [
        "add_job(repeat('a', 128), queue_name => repeat('q', 128), job_key => repeat('k', 512))",
        "add_job('a', priority => -32768, max_attempts => 32767, flags => '{}')",
        "add_job('a', priority => 32767, job_key_mode => 'unheard of')",
    ],
    "nothing": [
        "remove_job('k')",
        "remove_job(null)",
        "add_jobs('{}')",
        "complete_jobs('{99}')",
        "permanently_fail_jobs(null)",
        "reschedule_jobs('{}')",
    ],
    "errors": [
        "add_job(repeat('a', 129))",
        "add_job(null)",
        "add_job('a', queue_name => repeat('q', 129))",
        "add_job('a', job_key => '')",
        "add_job('a', job_key => repeat('k', 513))",
        "add_job('a', max_attempts => 0)",
        "add_job('a', max_attempts => 32768)",
        "add_job('a', priority => 32768)",
        "add_job('a', job_key => 'k', job_key_mode => 'unheard of')",
        "add_jobs(array_fill(('a', null, null, null, null, 'k', null, null)::$.job_spec, array[2]))",
        "add_job('a')",
        f"reschedule_jobs({ALL}, max_attempts => 0)",
        f"reschedule_jobs({ALL}, priority => 32768)",
    ],
}


@pytest.fixture(scope="module")
def connection(server_url, filled_by_graphile):
    with database(server_url, copy_of=filled_by_graphile) as url:
        report("compat", "graphile", "--graphile-schema", "ours", "--database", url)
        with psycopg.connect(url, row_factory=dict_row, autocommit=True) as connection:
            yield connection


def transcript(connection, schema, script):
    """What each step gave or raised, and the view after it. Ids go by the order in which they appear."""
    numbers, seen = {None: None}, []

    def comparable(row):
        row |= {"id": numbers.setdefault(row["id"], len(numbers)), "locked_by": bool(row["locked_by"])}
        for column, value in row.items():
            if isinstance(value, datetime) and abs(value - datetime.now(UTC)) < timedelta(minutes=5):
                row[column] = "now"
        return {column: value for column, value in row.items() if column not in ("task_id", "job_queue_id")}

    def rows(statement):
        found = connection.execute(statement.replace("$", schema)).fetchall()
        return [comparable(row) for row in sorted(found, key=lambda row: row["id"] or 0)]

    with connection.transaction(force_rollback=True):
        for step in script:
            if (schema, step) in WORK:
                connection.execute(WORK[schema, step])
                continue
            try:
                with connection.transaction():
                    seen.append((step, rows(f"select * from $.{step}")))
            except psycopg.Error as error:
                seen.append((step, error.sqlstate))
            seen += [rows("select * from $.jobs"), rows("select * from $._private_jobs")]
    return seen


@pytest.mark.parametrize("name", SCRIPTS)
def test_it_answers_as_graphile_worker_does(connection, name):
    expected = transcript(connection, "theirs", SCRIPTS[name])
    refused = [answer for _, answer in expected[::3] if isinstance(answer, str)]
    assert len(refused) == (12 if name == "errors" else 0)
    for ours, theirs in zip(transcript(connection, "ours", SCRIPTS[name]), expected, strict=True):
        assert ours == theirs


def test_parameters_defaults_and_columns_are_the_same(connection):
    def shapes(schema):
        functions = connection.execute(
            """select proname, pg_get_function_arguments(oid), pg_get_function_result(oid), proisstrict
            from pg_proc
            where pronamespace = %s::regnamespace and proname !~ '^(_|force_unlock)' order by 1""",
            [schema],
        ).fetchall()
        columns = connection.execute(
            """select relname, attname, atttypid from pg_attribute join pg_class c on c.oid = attrelid
            where relnamespace = %s::regnamespace and relname in ('jobs', 'job_spec', '_private_jobs')
                and attnum > 0 and not attisdropped order by relname, attnum""",
            [schema],
        ).fetchall()
        assert len(functions) == 6
        return [str(row).replace(f"{schema}.", "") for row in functions + columns]

    assert shapes("ours") == shapes("theirs")
