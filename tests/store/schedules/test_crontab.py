"""graphile-worker's crontab format."""

import re
from datetime import UTC, datetime
from itertools import islice

import pytest

from oarlock import App, ConfigurationError
from oarlock.model.recurrence import parse
from oarlock.tasks.crontab import parse_crontab, read_crontab
from tests.store.schedules.support import START
from tests.support.helpers import advance_clock

CRONTAB = """\
# minute hour day month weekday task ?options {payload}

*/5 * * * * email.sweep
7 * * * * billing.reconcile ?max=3&priority=-1
30 4 * * 1 digest ?id=monday&fill=1d2h&queue=digests {language: 'fr', greeting: "Été ☀ # ?"}
0 6 1,15 * 7 invoices:remind ?jobKey=remind&jobKeyMode=preserve_run_at {days: [3, 10],}
"""


def test_options_and_payloads():
    sweep, reconcile, digest, remind = parse_crontab(App(), CRONTAB)
    assert (sweep.name, sweep.rule, sweep.tz) == ("email.sweep", "*/5 * * * *", "UTC")
    assert (sweep.read_policy().catch_up, digest.read_policy().catch_up) == ("none", 26 * 3600)
    assert reconcile.read_spec().priority == 1
    assert '"attempts":3' in reconcile.read_spec().retry
    assert (digest.name, digest.read_spec().task, digest.read_spec().queue) == ("monday", "digest", "digests")
    assert '"concurrency":1' in digest.read_spec().flow
    assert (digest.args, remind.args) == ('{"language":"fr","greeting":"Été ☀ # ?"}', '{"days":[3,10]}')
    assert (remind.read_spec().key, remind.read_spec().on_conflict) == ("remind", "preserve_run_at")


@pytest.mark.parametrize(
    "saved",
    [
        CRONTAB.replace("\n", "\r\n"),
        CRONTAB.replace("\n", "\r"),
        "\ufeff" + CRONTAB,
        CRONTAB.replace(" * ", "\t*\t").replace(" {", "\t{"),
        CRONTAB.replace("\n", " \t\n  "),
        CRONTAB.rstrip(),
    ],
    ids=["crlf", "cr", "bom", "tabs", "spaces", "no final newline"],
)
def test_files_as_people_save_them(tmp_path, saved):
    (tmp_path / "crontab").write_bytes(saved.encode())
    assert parse_crontab(App(), read_crontab(tmp_path / "crontab")) == parse_crontab(App(), CRONTAB)


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    with pytest.raises(ConfigurationError, match="No such file"):
        read_crontab(tmp_path / "crontab")
    (tmp_path / "crontab").write_text(CRONTAB, encoding="utf-16")
    with pytest.raises(ConfigurationError, match="not UTF-8"):
        read_crontab(tmp_path / "crontab")


@pytest.mark.parametrize(
    ("fields", "days"),
    [
        ("*/2 * 1", [3, 5, 6, 7, 9]),  # either, where cron would want both
        ("1-31 * 1", [6, 13, 20, 27, 3]),  # both, where cron would take either
        ("15 * 1-7", [15, 15, 15, 15, 15]),
        ("3 * */7", [3, 5, 12, 19, 26]),
    ],
)
def test_the_day_of_month_rule(fields, days):
    [definition] = parse_crontab(App(), f"0 0 {fields} task")
    found = islice(parse(definition.rule).between(START), 5)
    assert [datetime.fromtimestamp(at, UTC).day for at in found] == days


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("* * * * task", "expected 'minute hour"),
        ("* * * * * * task", "expected 'minute hour"),
        ("* 24 * * * task", "the hour field is '24'"),
        ("0 0 30 2 * task", "never fires"),
        ("* * * * * task ?fil=1h", "not 'fil'"),
        ("* * * * * task ?max=1&max=2", "max is given twice"),
        ("* * * * * task ?max=many", "max must be a whole number"),
        ("* * * * * task ?fill=2", "no length of time"),
        ("* * * * * task ?jobKeyMode=replace", "without jobKey"),
        ("* * * * * task {a: }", "not a JSON5 object"),
        ("* * * * * task {a: NaN}", "cannot hold the number"),
        ("* * * * * task {a: " + "[" * 5000, "not a JSON5 object"),
        ("* * * * * known {n: 'x'}", "argument 'n' of known does not fit"),
        ("* * * * * first", "another schedule is named 'first'"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_line_is_named(line, cause):
    app = App()

    @app.task(name="known")
    def known(n: int) -> None: ...

    with pytest.raises(ConfigurationError, match=f"^line 3 of the crontab: .*{re.escape(cause)}"):
        parse_crontab(app, f"# comment\n* * * * * first\n{line}")


@pytest.mark.slow
def test_a_worker_fills_in_and_gives_cron_to_tasks_that_take_it(project):
    project.write("""
        @app.task(name="a.plain")
        def plain(n: int):
            note("plain", n=n)

        @app.task(name="aware")
        def aware(_cron: dict):
            note("aware", cron=_cron, due=oarlock.current().schedule.due_at.isoformat())
    """)
    (project.folder / "crontab").write_text("0 0 * * * a.plain ?fill=1d {n: 1}\n0 0 * * * aware ?fill=2d\n")
    for days in (0, 3):
        project.app.migrate()
        advance_clock(project.app, days * 86400)
        assert project.worker("--crontab", "crontab", "--drain", ready=False).wait() == 0
    assert [note["n"] for note in project.notes("plain")] == [1]
    assert len(project.notes("aware")) == 2
    for note in project.notes("aware"):
        assert note["cron"] == {"ts": note["due"].replace("+00:00", ".000Z"), "backfilled": True}


def test_a_worker_refuses_a_bad_crontab_before_it_starts(make_project, sqlite_url):
    project = make_project(sqlite_url)
    project.write("@app.task\ndef tick(): ...")
    (project.folder / "crontab").write_text("\n61 * * * * tasks.tick\n")
    refused = project.cli("worker", "tasks:app", "--crontab", "crontab", check=False)
    assert refused.returncode == 1
    assert refused.stderr.startswith("oarlock: line 2 of the crontab:")
