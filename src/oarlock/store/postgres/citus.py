"""`oarlock doctor`'s check of a Citus cluster, where Oarlock's tables must stay on the coordinator."""

from oarlock.model.findings import Finding, fine, problem
from oarlock.store.database.operation import Op, column, dialect, query
from oarlock.store.postgres import drift

CHECK = "Citus"
MAX_NAMED = 3
_UNDO = (
    "Call undistribute_table on each, and run the doctor again, as Citus may have dropped a function. "
    "If Citus refuses, restore the schema from a backup."
)


def examine() -> Op[list[Finding]]:
    if not (yield query("has_citus"))[0][0]:
        return []
    schema = (yield from dialect()).schema
    found = []
    if tables := (yield from column("tables_managed_by_citus", tables=drift.tables())):
        names = ", ".join(f"{schema}.{table}" for table in tables[:MAX_NAMED])
        more = f" and {len(tables) - MAX_NAMED} more" if len(tables) > MAX_NAMED else ""
        message = f"Citus manages {names}{more}, but Oarlock needs ordinary tables on the coordinator"
        found.append(problem(CHECK, message, _UNDO))
    found += [
        problem(
            CHECK,
            f"trigger {trigger} on {table} calls Oarlock from the workers, which do not have its tables",
            "Drop the trigger, and enqueue from the application in the transaction that writes to the table.",
        )
        for trigger, table in (yield query("triggers_on_shards"))
    ]
    return found or [fine(CHECK, "Oarlock's tables are on the coordinator")]
