"""A slip on the command line is refused. It never becomes some other command."""

import shlex

import pytest
from typer.testing import CliRunner

from oarlock import App, OarlockError
from oarlock.cli import cli


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("queues --database sqlite:///other.db pause default", "--database goes after the subcommand"),
        ("queues --json list", "--json goes after the subcommand"),
        ("jobs cancel --queue default --state ''", "names no state"),
        ("jobs delete --queue default --database ''", "it is empty"),
        ("serve --database '' --max-request-rate x", "it is empty"),
        ("demo --database '' --port 0", "it is empty"),
        ("jobs cancel --created-after 2020-01-01", "--created-after needs a time zone, as in 2020-01-01T"),
        ("queues configure default --clear name", "--clear must be one of"),
    ],
)
def test_a_slip_is_named_and_changes_nothing(command, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = App()
    job = app.enqueue("task")
    done = CliRunner().invoke(cli, shlex.split(command))
    assert done.exit_code != 0
    assert complaint in (str(done.exception) if isinstance(done.exception, OarlockError) else done.output)
    assert (job.info().state, app.queues.list()[0].paused) == ("ready", False)
    app.close()


def test_a_preview_ends_with_the_calendar():
    done = CliRunner().invoke(cli, ["schedules", "preview", "@every 5000w", "--count", "1000"])
    assert done.output.endswith("and never again\n")


@pytest.mark.parametrize("command", ["enqueue t -", "enqueue t --lines -", "publish event -"])
def test_input_that_is_too_long_is_refused_before_it_is_parsed(command, sqlite_url):
    done = CliRunner().invoke(cli, [*command.split(), "--database", sqlite_url], input=bytes(9 * 2**20))
    assert "the input for one job is over the limit of 8,388,608 bytes" in str(done.exception)
