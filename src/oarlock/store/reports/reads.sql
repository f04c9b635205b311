-- name: info_columns
id, task, queue, tenant, state, blocked_on, reason, cancelling, args, result, rank, attempts, crashes,
last_error, retry, timeout, key, flow, parent_id, lease, meta, created_at, run_at, expires_at, started_at,
finished_at

-- name: errors_of
select job_id, attempt, at, type, message, traceback from {job_error}
where job_id in bigint[:ids] order by job_id, claim

-- name: progress_of
select job_id, value from {job_progress} where job_id in bigint[:ids]

-- name: endings_of
select id, cast(null as text), cast(null as text), cast(null as text), cast(null as text)
from {job} where id in bigint[:ids]
union all
select id, state, result, reason, last_error from {history} where id in bigint[:ids]

-- name: workers
select
    id, about, started_at, renewed_at, renewed_at + period > {now},
    (select count(*) from {job} where state = 'running' and lease = l.id)
from {lease} l where kind = 'worker' order by id

-- name: newest_ids
select (select max(id) from {job}), (select max(id) from {history})
