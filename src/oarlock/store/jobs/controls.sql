-- name: is_replayed
-- A replay writes this field first, so that the filter parses no JSON.
coalesce(meta like '{"replay_id":%', false)

-- name: is_dead_letter_copy
coalesce(meta like '{"dead_letter_of":%', false)

-- name: is_editable
-- A suspended job's steps have seen its arguments, and a workflow's arguments are its graph.
not coalesce(flow like '{"workflow":%', false)
and not exists (select 1 from {job} live where live.id = listed.id and live.suspended)

-- name: lock_dead_letters
select id, task, queue, tenant, rank, timeout, retention, retry, dead_letter, flow, meta, args
from {history} where id in bigint[:ids] and state = 'failed' and not {@is_replayed} {lock_or_skip}

-- name: dead_letters_among
select id from {history} where id in bigint[:ids] and state = 'failed' and not {@is_replayed}

-- name: replayed_among
select id from {history} where id in bigint[:ids] and {@is_replayed}

-- name: mark_replayed
update {history} set meta = :meta where id = :id

-- name: update_waiting
update {job} set
    args = coalesce(:args, args), rank = coalesce(:rank, rank), run_at = coalesce(:run_at, run_at),
    state = case
        when state = 'blocked' then state when coalesce(:run_at, run_at) > {now} then 'scheduled' else 'ready'
    end
where id in bigint[:ids]
