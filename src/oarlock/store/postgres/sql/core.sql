-- name: begin
-- A queue's statistics are always out of date, so the planner is held to the indexes. The timeout
-- frees the locks of a process that is stopped in the middle of a transaction.
begin isolation level read committed;
set local enable_seqscan = off; set local enable_bitmapscan = off; set local enable_sort = off;
set local enable_hashjoin = off; set local enable_mergejoin = off; set local jit = off;
set local plan_cache_mode = force_generic_plan;
set local idle_in_transaction_session_timeout = '10s'

-- name: begin_migration
-- While DDL waits for a lock, everything else queues behind it: hence the short lock timeout.
begin isolation level read committed;
select pg_advisory_xact_lock(hashtext('oarlock migrations of {schema}'));
set local lock_timeout = '200ms'; set local statement_timeout = 0

-- name: has_schema
-- Read from the table: to_regclass can answer from a cache that predates another process's migration.
select exists (
    select from pg_class c join pg_namespace n on n.oid = c.relnamespace
    where n.nspname = '{schema}' and c.relname = 'migration'
)

-- name: notify
select cast({ring}(cast(:topic as text)) as text)

-- name: put
-- writes
select id, created from {put}(
    json_populate_record(cast(null as {spec}), cast(cast(:spec as text) as json)),
    cast(:args as text), cast(:notify as boolean)
)

-- name: put_simple
-- `put` for a job that is due now and concerns no other, at half the cost.
insert into {job} (
    rank, run_at, created_at, state, queue, task, tenant, args, expires_at, timeout, retention, retry, dead_letter, meta
)
select
    -coalesce(cast(:priority as bigint), q.priority, 0), {now}, {now}, 'ready', given.queue,
    cast(:task as text), cast(:tenant as text), cast(:args as text), {now} + q.expires,
    coalesce(cast(:timeout as double precision), q.timeout), q.retention, coalesce(cast(:retry as text), q.retry),
    nullif(q.dead_letter, ''), cast(:meta as text)
from (select cast(:queue as text) as queue) given left join {queue} q on q.name = given.queue
returning id, case when cast(:notify as boolean) then {ring}('work') end

-- name: put_many
-- writes
select {put_many}(cast(:specs as text), cast(:picks as text), cast(:args as text), cast(:notify as boolean))

-- name: put_appending
-- writes
select {put_appending}(cast(:specs as text), cast(:picks as text), cast(:args as text), cast(:notify as boolean))

-- name: find_work
select * from {find_work}(cast(:since as double precision), cast(cast(:scope as text) as json))

-- name: claim_plain
-- writes
select * from {claim_plain}(
    cast(:lease as bigint), cast(:streams as text), cast(:count as integer), cast(:inline_bytes as integer)
)

-- name: archive
-- writes
select {archive}(
    cast(cast(:ids as text) as bigint[]), cast(cast(:claims as text) as jsonb),
    cast(cast(:bodies as text) as jsonb), cast(:state as text),
    cast(:reason as text), cast(:completing as boolean), cast(:notify as boolean)
)

-- name: hold_lease
-- Keeps the reaper out until this claim commits, without holding up a renewal.
select id from {lease} where id = :lease for key share

-- name: has_label
cast(flow as jsonb) -> 'labels' @> to_jsonb(cast(:label as text))

-- name: wait_briefly
-- writes
set local lock_timeout = '100ms'
