"""Roles that are no superusers, set up by the SQL in docs/deployment.md."""

import re
import uuid
from types import SimpleNamespace
from urllib.parse import urlsplit

import psycopg
import pytest

from oarlock import App, SchemaError
from oarlock.store.database import migrations
from tests.hosting.tour import take_the_tour
from tests.support.tools import ROOT

pytestmark = pytest.mark.unpooled


@pytest.fixture
def roles(postgres_url):
    """The URLs of the owner of the schema, and of the application."""
    [script] = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)
    # Roles belong to the whole server, which other tests share.
    suffix, parts = uuid.uuid4().hex, urlsplit(postgres_url)
    owner, application = f"oarlock_owner_{suffix}", f"shop_{suffix}"
    with psycopg.connect(postgres_url, autocommit=True) as admin:
        admin.execute(script.replace("oarlock_owner", owner).replace("shop", application))
        admin.execute(f"revoke temporary on database {admin.info.dbname} from public")
        admin.execute("revoke all on schema public from public")
        place = parts.netloc.rpartition("@")[2]
        yield SimpleNamespace(
            owner=parts._replace(netloc=f"{owner}:...@{place}").geturl(),
            application=parts._replace(netloc=f"{application}:...@{place}").geturl(),
        )
        for role in (owner, application):
            admin.execute(f"drop owned by {role} cascade; drop role {role}")


@pytest.mark.slow
def test_everything_works_for_a_role_with_no_ddl_rights(roles, make_project):
    assert App(roles.owner).migrate()
    log, problems = take_the_tour(make_project(roles.application))
    assert "polling takes over" not in log
    assert "wake-ups" not in problems

    with psycopg.connect(roles.application, autocommit=True) as connection:
        assert connection.execute("select oarlock.enqueue('t', key => 'k')").fetchone()[0] > 0
        assert connection.execute("select key from oarlock.jobs where task = 't'").fetchall() == [("k",)]
        for ddl in ("create table oarlock.t ()", "create temporary table t ()", "truncate oarlock.job"):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                connection.execute(ddl)


def test_that_role_is_told_who_must_migrate_and_can_use_what_an_upgrade_adds(roles):
    with pytest.raises(SchemaError, match=r"permission denied.*run `oarlock migrate` as"):
        App(roles.application).enqueue("t")
    database = App(roles.owner)._database
    script = """
        create table oarlock.novelty (id bigserial);
        insert into oarlock.migration (version, oldest_reader) values (99, 1);
    """
    upgrade = [*migrations.shipped(database.dialect), migrations.Migration(99, script)]
    migrations.migrate(database, upgrade, timeout=30)
    assert App(roles.application).enqueue("t").created
    with psycopg.connect(roles.application) as connection:
        assert connection.execute("insert into oarlock.novelty default values returning id").fetchone() == (
            1,
        )
