-- name: is_workflow
task = 'oarlock.workflow' and substr(flow, 1, 11) = '{"workflow"'

-- name: ready_workflows
select id from {job} where state = 'ready' and lane = :lane order by rank, run_at, id limit :count

-- name: running_workflows
select id from {job} where id in bigint[:ids] and blocked_on = 'steps'

-- name: begin_workflows
-- `suspended` makes the workflow count as started for its key, so that a new job cannot replace it.
update {job} set
    state = 'blocked', blocked_on = 'steps', suspended = true, claim = claim + 1, attempts = attempts + 1,
    started_at = {now}, expires_at = null, last_error = null
where id in bigint[:ids]
returning id, claim, timeout

-- name: reopen_steps
update {workflow_step} set state = 'running'
where workflow_id in bigint[:ids] and state in ('failed', 'skipped', 'cancelled') and jobs > 0

-- name: steps_by_state
{workflow_step} s

-- name: running_steps
-- Two index descents for each step, however many jobs it has: whether any is unfinished, and the first
-- unsuccessful one.
select
    s.workflow_id, s.name, s.first_job, s.last_job, s.jobs,
    (
        select id from {job} where parent_id = s.workflow_id and id between s.first_job and s.last_job
        order by id desc limit 1
    ) is null,
    (
        select id from {history}
        where state in ('cancelled', 'failed') and state <> 'completed' and id between s.first_job and s.last_job
            and parent_id + 0 = s.workflow_id
        order by state desc, id limit 1
    ),
    s.halts
from {@steps_by_state} where s.workflow_id in bigint[:ids] and s.state = 'running'

-- name: step_states
select name, state, result, error, revision from {workflow_step} where workflow_id = :id and revision >= :revision

-- name: size_of_results
select coalesce(sum(length(result)), 0) from {history}
where parent_id = :id and id between :first and :last and state = 'completed'

-- name: results_of_step
-- Null for a job that did not complete.
select case when state = 'completed' then result end, meta from {history}
where parent_id = :id and id between :first and :last order by id

-- name: save_steps
insert into {workflow_step} (
    workflow_id, name, state, result, error, first_job, last_job, jobs, halts, shared_context, revision,
    started_at, finished_at
)
select given.*, case when jobs > 0 then {now} end, case when state <> 'running' then {now} end
from rows(:steps as workflow_id bigint, name text, state text, result text, error text, first_job bigint,
    last_job bigint, jobs integer, halts boolean, shared_context text, revision bigint) given
where true
on conflict (workflow_id, name) do update set
    state = excluded.state, result = excluded.result, error = excluded.error, revision = excluded.revision,
    finished_at = excluded.finished_at

-- name: children_left_behind
-- One statement, so that the new children of a parent that was retried meanwhile are not among them.
select child.id from {job} child
where child.parent_id in bigint[:ids] and not child.cancelling
    and (select 1 from {job} where id = child.parent_id) is null
limit :count

-- name: cancelled_among
select id from {history} where id in bigint[:ids] and state || '' = 'cancelled'

-- name: ended_children_with_children
select id from {history} child where parent_id in bigint[:ids] and claim > 0 and coalesce(
    (select 1 from {job} where parent_id = child.id limit 1), (select 1 from {history} where parent_id = child.id limit 1)
) = 1

-- name: live_jobs_of_steps
select j.id from {workflow_step} s cross join {job} j
where s.workflow_id = :id and s.name in text[:names] and j.parent_id = :id and j.id between s.first_job and s.last_job
    and not j.cancelling

-- name: finished_workflows
select id, tenant, args, meta from {history} where id in bigint[:ids] and state || '' <> :but {lock_or_skip}

-- name: completed_jobs_of_steps
select s.name, h.id, h.finished_at, h.result, h.meta from {workflow_step} s cross join {history} h
where s.workflow_id = :id and s.name in text[:names] and h.parent_id = :id and h.id between s.first_job and s.last_job
    and h.state || '' = 'completed'
order by h.id

-- name: drop_steps
delete from {workflow_step} where workflow_id = :id and name in text[:names]

-- name: set_meta
update {job} set meta = :meta where id = :id
