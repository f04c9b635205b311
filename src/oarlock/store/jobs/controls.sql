-- name: is_replayed
-- A replay writes this field first, so that the filter parses no JSON.
coalesce(meta like '{"replay_id":%', false)

-- name: is_dead_letter_copy
coalesce(meta like '{"dead_letter_of":%', false)

-- name: is_editable
-- A suspended job's steps have seen its arguments, and a workflow's arguments are its graph.
not coalesce(flow like '{"workflow":%', false)
and not exists (select 1 from {job} live where live.id = listed.id and live.suspended)

-- name: can_be_replayed
-- A job set is no work of its own, and an undo job is nothing without its checkpoints.
state = 'failed' and not {@is_replayed} and task <> 'oarlock.job_set' and not coalesce(meta like '%"undo_of":%', false)

-- name: lock_dead_letters
select id, task, queue, tenant, rank, timeout, retention, retry, dead_letter, flow, meta, args
from {history} where id in bigint[:ids] and {@can_be_replayed} {lock_or_skip}

-- name: lock_failed_children
select id, coalesce({@is_workflow}, false), tenant, flow, meta from {history}
where parent_id in bigint[:ids] and state || '' = 'failed' and not {@is_replayed} {lock_or_skip}

-- name: dead_letters_among
select id from {history} where id in bigint[:ids] and {@can_be_replayed}

-- name: never_retried_among
select id from {history} where id in bigint[:ids] and ({@is_replayed} or task = 'oarlock.job_set')

-- name: update_waiting
update {job} set
    rank = coalesce(:rank, rank), run_at = coalesce(:run_at, run_at),
    state = case
        when state = 'blocked' then state when coalesce(:run_at, run_at) > {now} then 'scheduled' else 'ready'
    end
where id in bigint[:ids]
