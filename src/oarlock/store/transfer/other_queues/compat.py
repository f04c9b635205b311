"""Installing the interface in graphile_compat.sql."""

from contextlib import closing
from importlib.resources import files

from oarlock.model.errors import DatabaseUnavailable, SchemaError
from oarlock.store.database.database import DEFAULT_TIMEOUT, Database
from oarlock.store.database.runner import COMMIT

# The lock waits for producers' open transactions, so that every job they add is in the retired tables.
# The new schema lets in the roles that the old one did.
_RETIRE = """
set local lock_timeout = '10s';
lock table {graphile}._private_jobs;
alter schema {graphile} rename to {retired};
create schema {graphile};
do $$ declare grantee text; begin
    for grantee in
        select coalesce(nullif(a.grantee, 0)::regrole::text, 'public')
        from pg_namespace n, aclexplode(coalesce(n.nspacl, acldefault('n', n.nspowner))) a
        where n.oid = '{retired}'::regnamespace and a.privilege_type = 'USAGE'
    loop
        execute 'grant usage on schema {graphile} to ' || grantee;
    end loop;
end $$;
"""


def install(database: Database, schema: str, *, retire_to: str | None) -> None:
    """Install in one transaction, so that producers always find either the real functions or Oarlock's."""
    script = (files("oarlock.store.transfer.other_queues") / "graphile_compat.sql").read_text("utf-8")
    if retire_to:
        script = _RETIRE.replace("{retired}", f'"{retire_to}"') + script
    database.ensure_schema()
    with closing(database.connect(DEFAULT_TIMEOUT)) as connection:
        connection.execute(database.dialect.statement("begin_migration"), {})
        try:
            connection.run_script(database.dialect.expand(script.replace("{graphile}", f'"{schema}"')))
        except DatabaseUnavailable as error:
            raise DatabaseUnavailable(f"nothing was installed, so try again: {error}") from None
        except Exception as error:
            raise SchemaError(f"cannot install in the schema {schema} of {database.label}: {error}") from None
        connection.execute(COMMIT, {})
