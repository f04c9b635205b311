-- name: job_columns
id, state, claim, attempts, crashes, lone_crashes, cancelling, suspended, lease, run_at, queue, task, tenant,
blocked_on, retry, retention, dead_letter, key, lane, flow, parent_id, meta, started_at, append, handed_back

-- name: arguments_of
select id, args from {job} where id in bigint[:ids]

-- name: lock_jobs
select {@job_columns} from {job} where id in bigint[:ids] {lock_or_skip}

-- name: lock_job
select {@job_columns} from {job} where id = :id {lock}

-- name: current_claims
select id, claim, lease from {job} where id in bigint[:ids]

-- name: requeue
update {job} set
    state = :state, lease = null, run_at = :run_at, blocked_on = :blocked_on, attempts = :attempts,
    crashes = :crashes, lone_crashes = :lone_crashes, suspended = :suspended, handed_back = :handed_back,
    expires_at = case when :suspended then null else expires_at end,
    last_error = coalesce(:last_error, last_error), flow = :flow, lane = :lane, meta = :meta
where id = :id

-- name: set_counts
update {job} set attempts = :attempts, crashes = :crashes where id = :id

-- name: unblock
update {job} set blocked_on = null, state = case when run_at > {now} then 'scheduled' else 'ready' end
where id in bigint[:ids]

-- name: record_error
insert into {job_error} (job_id, claim, attempt, at, type, message, traceback)
values (:job_id, :claim, :attempt, {now}, :type, :message, :traceback)
on conflict do nothing

-- name: set_progress
insert into {job_progress} (job_id, value) values (:id, :value)
on conflict (job_id) do update set value = excluded.value

-- name: copied_fields
select id, rank, args, task, queue, tenant, dead_letter, parent_id, meta from {history}
where id in bigint[:ids] and state || '' = 'failed' and dead_letter <> '' and not {@is_replayed}

-- name: lock_history
select id, state, tenant, key, flow, parent_id from {history} where id in bigint[:ids] {lock_or_skip}

-- name: finished_among
select id, state, tenant, key from {history} where id in bigint[:ids]

-- name: delete_history
delete from {history} where id in bigint[:ids] returning id, state, tenant, flow, parent_id

-- name: delete_errors
delete from {job_error} where job_id in bigint[:ids]

-- name: delete_progress
delete from {job_progress} where job_id in bigint[:ids]

-- name: delete_steps
delete from {workflow_step} where workflow_id in bigint[:ids]

-- name: delete_checkpoints
delete from {checkpoint} where job_id in bigint[:ids]

-- name: delete_signals
delete from {signal} where job_id in bigint[:ids]

-- name: delete_awaited
delete from {awaited} where job_id in bigint[:ids]

-- name: forget_keys
delete from {job_key} where (key, kind, tenant) in (
    select key, kind, tenant from {job_key} where job_id in bigint[:ids] and kind <> 'key' {lock_or_skip}
)

-- name: release_children
-- A child's record is kept for as long as its parent's, and from then on by its own retention.
update {history} set delete_at = finished_at + coalesce(retention, 604800)
where id {among}(
    select id from {history} where parent_id in bigint[:ids] and delete_at is null and state || '' <> 'failed'
    limit :count {lock_or_skip}
){once}
returning parent_id

-- name: existing_jobs
select id from {job} where id in bigint[:ids] union all select id from {history} where id in bigint[:ids]

-- name: mark_cancelling
update {job} set cancelling = true where id in bigint[:ids]

-- name: run_now
update {job} set state = 'ready', run_at = {now} where id in bigint[:ids]

-- name: revive
insert into {job} (
    id, rank, run_at, created_at, claim, state, queue, task, tenant, args, blocked_on,
    timeout, retention, retry, dead_letter, key, lane, flow, parent_id, meta, last_error
)
select
    id, rank, {now}, created_at, claim, case when key is null then 'ready' else 'blocked' end,
    queue, task, tenant, args, case when key is not null then 'key' end,
    timeout, retention, retry, dead_letter, key, lane, flow, parent_id, meta, last_error
from {history} where id in bigint[:ids]

-- name: live_children
select id from {job} where parent_id in bigint[:ids] and not cancelling

-- name: meta_of
-- And whether the job has ended.
select id, meta, false from {job} where id in bigint[:ids] union all select id, meta, true from {history} where id in bigint[:ids]

-- name: set_history_meta
update {history} set meta = :meta where id = :id

-- name: set_flow
update {job} set flow = :flow, lane = :lane, meta = :meta where id = :id

-- name: delete_stream_values
delete from {stream_value} where job_id in bigint[:ids]

-- name: forget_checkpoints
delete from {checkpoint} where job_id = :id and name in text[:names]
