-- name: info_columns
id, task, queue, tenant, state, blocked_on, reason, cancelling, args, result, rank, attempts, crashes,
last_error, retry, timeout, key, flow, parent_id, lease, meta, created_at, run_at, expires_at, started_at,
finished_at

-- name: errors_of
select job_id, attempt, at, type, message, traceback from {job_error}
where job_id in bigint[:ids] order by job_id, claim

-- name: progress_of
select job_id, value from {job_progress} where job_id in bigint[:ids]

-- name: newest_ids
select (select max(id) from {job}), (select max(id) from {history})

-- name: awaited_shown
select awaited_id from {awaited}
where job_id = :id and (select 1 from {job} where id = awaited_id) is not null order by awaited_id limit :count

-- name: is_suspended
select 1 from {job} where id = :id and suspended

-- name: stream_tail
select position, run, case when length(value) <= :longest then value end from {stream_value}
where job_id = :id order by position desc limit :count

-- name: has_retrying_step
select 1 from {checkpoint} where job_id = :id and kind = 'retrying' limit 1
