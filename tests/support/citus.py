"""Test databases on a Citus cluster, where each database has its own extension and list of workers."""

import psycopg

WORKERS = "select nodename, nodeport from pg_dist_node where groupid > 0 and noderole = 'primary'"


def workers(connection):
    """The host and port of each. Plain PostgreSQL has none."""
    [(is_citus,)] = connection.execute("select to_regclass('pg_dist_node') is not null")
    return connection.execute(WORKERS).fetchall() if is_citus else []


def connect(url, worker):
    host, port = worker
    return psycopg.connect(url, host=host, port=port, autocommit=True)


def execute_alone(node, statement, database, tries=5):
    """Citus keeps starting a daemon in a database that has been used, which stops a copy or a drop of it."""
    node.execute("select pg_terminate_backend(pid) from pg_stat_activity where datname = %s", [database])
    try:
        node.execute(statement)
    except psycopg.errors.ObjectInUse:
        if tries == 1:
            raise
        execute_alone(node, statement, database, tries - 1)


def join(admin, url, wanted):
    """Make a cluster of the database, which is on every node, unless its template was one already."""
    with psycopg.connect(url, autocommit=True) as coordinator, admin.transaction():
        if workers(coordinator):
            return
        # Adding a node rewrites its roles, which all of its databases share.
        admin.execute("select pg_advisory_xact_lock(hashtext('citus_add_node'))")
        coordinator.execute("create extension if not exists citus")
        address = [coordinator.info.host, coordinator.info.port]
        coordinator.execute("select citus_set_coordinator_host(%s, %s)", address)
        for worker in wanted:
            with connect(url, worker) as connection:
                connection.execute("create extension if not exists citus")
            coordinator.execute("select citus_add_node(%s, %s)", worker)
