-- name: defaults_of_queues
select name, priority, expires, timeout, retention, retry, dead_letter
from {queue} where name in text[:names] {lock}

-- name: insert_jobs
insert into {job} (
    rank, run_at, created_at, state, queue, task, tenant, args, blocked_on, expires_at,
    timeout, retention, retry, dead_letter, key, lane, flow, parent_id, meta
)
select
    :rank, :run_at, :created_at, :state, :queue, :task, :tenant, value, :blocked_on, :expires_at,
    :timeout, :retention, :retry, :dead_letter, :key, :lane, :flow, :parent_id, :meta
from json_each(:arguments)

-- name: last_id
select last_insert_rowid()

-- name: replace_job
update {job} set
    rank = :rank, run_at = :run_at, state = :state, queue = :queue, task = :task, args = :args,
    expires_at = :expires_at, timeout = :timeout, retention = :retention, retry = :retry,
    dead_letter = :dead_letter, lane = :lane, flow = :flow, meta = :meta,
    attempts = 0, crashes = 0, lone_crashes = 0, last_error = null
where id = :id

-- name: remembered_job
select job_id from {job_key} k
where key = :key and kind = :kind and tenant = :tenant and coalesce(expires_at > :now, true)
    and (exists (select 1 from {job} where id = k.job_id) or exists (select 1 from {history} where id = k.job_id))

-- name: remember_job
insert or replace into {job_key} (tenant, kind, key, job_id, expires_at)
values (:tenant, :kind, :key, :job_id, :expires_at)

-- name: key_holders
select id, lease is not null or suspended, blocked_on, attempts, run_at, created_at, flow
from {job} where key = :key and tenant = :tenant order by blocked_on is 'key', id
