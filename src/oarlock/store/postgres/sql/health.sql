-- name: holds_horizon
coalesce(backend_xmin, backend_xid) is not null and pid <> pg_backend_pid()
    and backend_type is distinct from 'autovacuum worker'
    and (datname is null or datname = current_database() or backend_xid is not null)

-- name: horizon_sessions
-- Another role's session hides when it began, but not how many transactions it holds back.
select
    pid, coalesce(nullif(application_name, ''), cast(usename as text), backend_type), backend_type = 'walsender',
    date_part('epoch', clock_timestamp() - xact_start), greatest(age(backend_xmin), age(backend_xid))
from pg_stat_activity
where {@holds_horizon}
order by 5 desc

-- name: horizon_slots
select slot_name, active, age(xmin) from pg_replication_slots where xmin is not null

-- name: horizon_prepared
select gid, date_part('epoch', clock_timestamp() - prepared) from pg_prepared_xacts

-- name: table_health
select
    s.relname, s.n_live_tup, s.n_dead_tup,
    exists (
        select from pg_options_to_table(c.reloptions)
        where option_name = 'autovacuum_enabled' and not cast(option_value as boolean)
    )
from pg_stat_user_tables s join pg_class c on c.oid = s.relid
where s.schemaname = '{schema}' order by s.n_dead_tup desc

-- name: server_settings
select name, setting from pg_settings where name in (
    'autovacuum', 'track_counts', 'fsync', 'synchronous_commit', 'max_connections', 'superuser_reserved_connections'
)

-- name: sessions
select
    count(*) filter (where datname is not null and usename is not null),
    count(*) filter (where datname = current_database() and query = 'listen "{schema}"'),
    count(*) filter (where datname = current_database() and usename is not null and state is null)
from pg_stat_activity

-- name: lagging_slots
select slot_name, cast(pg_wal_lsn_diff(
    case when pg_is_in_recovery() then pg_last_wal_replay_lsn() else pg_current_wal_lsn() end, restart_lsn
) as bigint)
from pg_replication_slots where restart_lsn is not null order by 2 desc
