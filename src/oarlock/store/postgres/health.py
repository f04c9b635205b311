"""What `oarlock doctor` looks for on PostgreSQL."""

from oarlock.model.findings import Finding, fine, megabytes, problem
from oarlock.store.database.operation import Op, Rows, query
from oarlock.store.reports import worker_reads

# Where a holder's age in seconds is unknown, it is old once this many transactions have passed it.
OLD_IN_TRANSACTIONS = 100_000
MANY_DEAD_TUPLES = 100_000
MAX_RETAINED_WAL = 8 * 2**30
MIN_FREE_CONNECTIONS = 0.1


def examine(schema: str, old_after: float) -> Op[list[Finding]]:
    settings = dict((yield query("server_settings")))
    tables = yield query("table_health")
    [(connected, listening, hidden)] = yield query("sessions")
    [(is_standby,)] = yield query("is_standby")
    workers = sum(worker.alive for worker in (yield from worker_reads.workers()))
    return [
        *(yield from _horizon(old_after)),
        *_dead_tuples(schema, tables),
        *_autovacuum(schema, tables, settings),
        *_retained_wal((yield query("lagging_slots"))),
        fine("wake-ups", "not checked on a standby")
        if is_standby
        else _listeners(workers, listening, hidden),
        _connections(
            connected, int(settings["max_connections"]) - int(settings["superuser_reserved_connections"])
        ),
        _durability(settings),
    ]


def has_old_transaction(old_after: float) -> Op[bool]:
    """A concurrent reindex waits for these, but not for a standby or a replication slot."""
    sessions = [row[3:] for row in (yield query("horizon_sessions")) if not row[2]]
    prepared = [(seconds, 0) for _, seconds in (yield query("horizon_prepared"))]
    return any(
        transactions >= OLD_IN_TRANSACTIONS if seconds is None else seconds >= old_after
        for seconds, transactions in sessions + prepared
    )


def _horizon(old_after: float) -> Op[list[Finding]]:
    check, found = "vacuum horizon", []
    for pid, name, is_standby, seconds, transactions in (yield query("horizon_sessions")):
        if seconds is not None and seconds >= old_after:
            message = f"session {pid} ({name}) has had a transaction open for {seconds:,.0f} s"
        elif seconds is None and transactions >= OLD_IN_TRANSACTIONS:
            message = f"session {pid} ({name}) holds a snapshot {transactions:,} transactions old"
        else:
            continue
        remedy = f"End it: select pg_terminate_backend({pid}). Set idle_in_transaction_session_timeout."
        if is_standby:
            remedy = "End the long query on that standby, or turn its hot_standby_feedback off."
        found.append(problem(check, message, remedy))
    for slot, active, transactions in (yield query("horizon_slots")):
        if not active or transactions >= OLD_IN_TRANSACTIONS:
            message = f"replication slot {slot!r} holds a snapshot {transactions:,} transactions old"
            found.append(
                problem(check, message, "Let its standby catch up, or use pg_drop_replication_slot.")
            )
    for name, seconds in (yield query("horizon_prepared")):
        if seconds >= old_after:
            message = f"transaction {name!r} has been prepared for {seconds:,.0f} s"
            found.append(problem(check, message, "Finish it with COMMIT PREPARED or ROLLBACK PREPARED."))
    return found or [fine(check, "nothing old holds it back")]


def _dead_tuples(schema: str, tables: Rows) -> list[Finding]:
    return [
        problem(
            "dead tuples",
            f"{schema}.{name} has {dead:,} dead rows beside {live:,} live ones",
            f"Free the vacuum horizon if it is held, then run: vacuum {schema}.{name}",
        )
        for name, live, dead, _ in tables
        if dead > max(MANY_DEAD_TUPLES, live)
    ] or [fine("dead tuples", f"{sum(dead for _, _, dead, _ in tables):,} await vacuum")]


def _autovacuum(schema: str, tables: Rows, settings: dict[str, str]) -> list[Finding]:
    check = "autovacuum"
    return [
        problem(
            check,
            f"{name} is off on the server",
            f"Run: alter system set {name} = on; select pg_reload_conf()",
        )
        for name in ("autovacuum", "track_counts")
        if settings[name] != "on"
    ] + [
        problem(
            check,
            f"it is off for {schema}.{name}",
            f"Run: alter table {schema}.{name} reset (autovacuum_enabled)",
        )
        for name, _, _, disabled in tables
        if disabled
    ] or [fine(check, "on")]


def _retained_wal(slots: Rows) -> list[Finding]:
    remedy = "Let its consumer catch up, or use pg_drop_replication_slot. Set max_slot_wal_keep_size."
    return [
        problem("write-ahead log", f"replication slot {name!r} retains {megabytes(size)}", remedy)
        for name, size in slots
        if size > MAX_RETAINED_WAL
    ] or [fine("write-ahead log", "no replication slot retains much")]


def _listeners(workers: int, listening: int, hidden: int) -> Finding:
    if listening >= workers:
        return fine("wake-ups", f"{listening} sessions listen, for {workers} workers")
    if listening + hidden >= workers:
        return fine("wake-ups", "not checked: this role cannot see other roles' sessions")
    return problem(
        "wake-ups",
        f"{listening} sessions listen, for {workers} workers; the rest start jobs only when they poll",
        "Behind a pooler, set OARLOCK_LISTEN_URL to the server itself. Check for App(notify=False).",
    )


def _connections(connected: int, allowed: int) -> Finding:
    message = f"{connected} of {allowed} are in use"
    if allowed - connected > MIN_FREE_CONNECTIONS * allowed:
        return fine("connections", message)
    remedy = "Raise max_connections, add a pooler, or run fewer processes with a higher --concurrency."
    return problem("connections", message, remedy)


def _durability(settings: dict[str, str]) -> Finding:
    for name in ("fsync", "synchronous_commit"):
        if settings[name] == "off":
            return problem(
                "durability", f"{name} is off, so a crash can lose committed jobs", f"Set {name} = on."
            )
    return fine("durability", "commits reach the disk")
