-- name: open_job_set
-- With a claim, cancelling the set cancels its members. `suspended` keeps it from being edited or replaced.
update {job} set claim = 1, suspended = true, started_at = {now}, expires_at = null where id = :id

-- name: hold_job_sets
select id, tenant from {job} where id in bigint[:ids] and task || '' = 'oarlock.job_set' and blocked_on in ('open', 'members')
{lock_shared}

-- name: close_job_set
update {job} set blocked_on = 'members' where id = :id and task || '' = 'oarlock.job_set' and blocked_on = 'open' returning id

-- name: job_set_state
select tenant, state, blocked_on from {job} where id = :id and task || '' = 'oarlock.job_set'
union all
select tenant, state, cast(null as text) from {history} where id = :id and task || '' = 'oarlock.job_set'

-- name: count_members
select case when lease is null then 'waiting' else 'running' end, count(*) from {job} where parent_id = :id group by 1
union all
select state, count(*) from {history} where parent_id = :id group by 1

-- name: job_sets_to_check
select id, false from {job} where id in bigint[:ids] and blocked_on = 'members'
union all
select id, true from {history} where id in bigint[:ids] and reason = 'member_failed'

-- name: any_live_child
select id from {job} where parent_id = :id order by parent_id desc, id desc limit 1

-- name: job_set_outcome
select ({@any_live_child}), (
    select id from {history}
    where state in ('cancelled', 'failed') and state <> 'completed' and parent_id + 0 = :id
    order by state desc, id desc limit 1
)

-- name: closed_job_set
select id, tenant, args, meta from {job} where id = :id and blocked_on = 'members'

-- name: lock_failed_job_set
select id, tenant, args, meta from {history} where id = :id and reason = 'member_failed' {lock_or_skip}

-- name: complete_failed_job_set
update {history} set
    state = 'completed', reason = null, result = 'null', finished_at = {now},
    delete_at = case when parent_id is null then {now} + coalesce(retention, 604800) end
where id = :id
