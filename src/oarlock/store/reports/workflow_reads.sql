-- name: step_versions
select workflow_id, name, state, first_job from {workflow_step} where workflow_id in bigint[:ids]

-- name: ended_children
select parent_id, count(*) from {history} where parent_id in bigint[:ids] group by parent_id

-- name: workflow_columns
id, tenant, state, blocked_on, reason, args, last_error, parent_id, meta, created_at, started_at, finished_at

-- name: workflow_runs
select id, claim from {job} where id in bigint[:ids]
union all
select id, claim from {history} where id in bigint[:ids]

-- name: described_steps
select
    s.workflow_id, s.name, s.state, s.result, s.error, s.first_job, s.jobs, s.started_at, s.finished_at,
    (
        select count(*) from {history}
        where parent_id = s.workflow_id and id between s.first_job and s.last_job and state = 'completed'
    ),
    (
        select count(*) from {history}
        where parent_id = s.workflow_id and id between s.first_job and s.last_job and state = 'failed'
    )
from {workflow_step} s where s.workflow_id in bigint[:ids]

-- name: job_range_of_step
select first_job, last_job from {workflow_step} where workflow_id = :id and name = :name and jobs > 0
