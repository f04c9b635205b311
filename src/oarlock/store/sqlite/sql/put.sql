-- name: defaults_of_queues
select name, priority, expires, timeout, retention, retry, dead_letter
from {queue} where name in text[:names] {lock}

-- name: into_job
insert into {job} (
    created_at, rank, run_at, state, queue, task, tenant, blocked_on, expires_at, timeout, retention, retry,
    dead_letter, append, parent_id, meta, key, lane, flow, args
)

-- name: draft_values
:created_at, :rank, :run_at, :state, :queue, :task, :tenant, :blocked_on, :expires_at, :timeout, :retention, :retry,
:dead_letter, :append, :parent_id, :meta

-- name: insert_identical
-- writes
{@into_job} select {@draft_values}, :key, :lane, :flow, value from json_each(:arguments)

-- name: insert_alike
-- writes
{@into_job} select {@draft_values}, * from rows(:jobs as key text, lane text, flow text, args text)

-- name: insert_jobs
-- writes
{@into_job} select :created_at, * from rows(:jobs as
    rank bigint, run_at real, state text, queue text, task text, tenant text, blocked_on text, expires_at real,
    timeout real, retention real, retry text, dead_letter text, append text, parent_id bigint, meta text,
    key text, lane text, flow text, args text)

-- name: keys_in_use
select json_group_array(number) from rows(:wanted as number bigint, tenant text, key text, idempotency_key text) given
where exists (select 1 from {job} indexed by {job_by_key} where key = given.key and tenant = given.tenant)
    or exists (select 1 from {job_key} where key = given.idempotency_key and kind = 'idempotency' and tenant = given.tenant)

-- name: remember_keys
insert into {job_key} (kind, tenant, key, job_id) select 'idempotency', * from rows(:keys as tenant text, key text, job_id bigint)

-- name: last_id
select last_insert_rowid()

-- name: put_keyed
insert into {put} values (
    :rank, :run_at, :created_at, :queue, :task, :tenant, :args, :blocked_on, :expires_at, :timeout, :retention,
    :retry, :dead_letter, :key, :lane, :flow, :parent_id, :meta,
    :line, :on_conflict, :key_while, :append, :max_wait, :throttle, :idempotency_key
)

-- name: placed
select id, created, accepted and :max_bytes is not null
    and (select length(cast(args as blob)) > :max_bytes from {job} where id = placed.id),
    drops_items and :max_bytes is not null
from {placed} placed

-- name: before_appending
savepoint oarlock_append

-- name: undo_appending
rollback to oarlock_append

-- name: after_appending
release oarlock_append
