"""Running the real packages, and Oarlock's commands."""

import json
import os
import subprocess
import uuid
from contextlib import contextmanager
from urllib.parse import urlsplit

import psycopg
from typer.testing import CliRunner

from oarlock.cli import cli
from tests.support import tools
from tests.support.helpers import eventually


def node_command(script):
    return [tools.node(), "--input-type=module", "--eval", script]


def node_options(url):
    return {"cwd": tools.node_modules().parent, "env": os.environ | {"DATABASE_URL": url}}


def node(script, url):
    """Gives what the script printed last, as JSON."""
    done = subprocess.run(
        node_command(script), **node_options(url), capture_output=True, text=True, timeout=90
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@contextmanager
def database(server_url, copy_of=None):
    name = f"test_{uuid.uuid4().hex}"
    template = f"template {urlsplit(copy_of).path[1:]}" if copy_of else ""
    with psycopg.connect(server_url, autocommit=True) as admin:
        admin.execute(f"create database {name} {template}")
        try:
            yield urlsplit(server_url)._replace(path=f"/{name}").geturl()
        finally:
            admin.execute(f"drop database {name} with (force)")


def execute(url, statement, parameters=None):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, parameters)
        return cursor.fetchall() if cursor.description else None


def contents(url, schema):
    """Every row of every table, with the transaction that wrote it."""
    with psycopg.connect(url) as connection:
        tables = connection.execute(
            "select tablename from pg_tables where schemaname = %s", [schema]
        ).fetchall()
        return {
            table: sorted(connection.execute(f"select xmin::text, t::text from {schema}.{table} t"))
            for (table,) in tables
        }


def invoke(*arguments):
    """In this process, so that a refusal is raised as the error it is."""
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)


def report(*arguments, status=0):
    result = invoke(*arguments, "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def await_a_blocked_session(url, count=1):
    waiting = "select 1 from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'"
    eventually(lambda: len(execute(url, waiting)) >= count)
