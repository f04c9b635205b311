-- `x between a and a order by x, id` leaves the planner no choice of walking the primary key instead.

-- name: plain_ready
from {job} where state = 'ready' and lane is null

-- name: ready_streams
-- One descent of the index for each queue and task, however many jobs they have.
with recursive head (id) as (
    select (select id {@plain_ready} order by queue, task, rank, run_at, id limit 1)
    union all
    select (
        select coalesce(
            (select id {@plain_ready} and queue = j.queue and task > j.task
                order by task, rank, run_at, id limit 1),
            (select id {@plain_ready} and queue > j.queue order by queue, task, rank, run_at, id limit 1)
        ) from {job} j where j.id = head.id
    ) from head where head.id is not null
)
select (select queue from {job} where id = found.id), (select task from {job} where id = found.id)
from (select id from head where id is not null limit :most) found

-- name: count_ready
select queue, task, (
    select count(*) from (
        select 1 {@plain_ready} and queue = given.queue and task = given.task
        order by rank, run_at, id limit :most
    ) counted
) from rows(:streams as queue text, task text) given

-- name: oldest_ready
-- The oldest job is the first of its priority. This reads the first `:priorities` priorities, and the lowest,
-- whose jobs starve first.
with recursive head (queue, task, id, depth) as (
    select queue, task, (
        select id {@plain_ready} and queue = given.queue and task = given.task order by rank, run_at, id limit 1
    ), 1 from rows(:streams as queue text, task text) given
    union all
    select queue, task, (
        select id {@plain_ready} and queue = head.queue and task = head.task
            and rank > (select rank from {job} j where j.id = head.id)
        order by rank, run_at, id limit 1
    ), depth + 1 from head where head.id is not null and depth < :priorities
)
select queue, (select run_at from {job} where id = head.id) from head where id is not null
union all
select queue, (
    select run_at {@plain_ready} and queue = head.queue and task = head.task and rank = (
        select rank {@plain_ready} and queue = head.queue and task = head.task order by rank desc limit 1
    ) order by run_at, id limit 1
) from head where id is not null and depth = :priorities

-- name: has_copy_flow
flow = '{"labels":["oarlock.dead_letter"]}'

-- name: state_or_copy
case when state = 'ready' and {@has_copy_flow} then 'copy' else state end as state

-- name: sample_columns
select queue, task, case
    when state = 'ready' and {@gate_of_sample} <> '' then 'blocked' else state
end, count(*), min(run_at)

-- name: sample_lanes
{@sample_columns} from (
    select queue, task, {@state_or_copy}, lane, run_at from {job} where state = 'ready' and lane is not null
    order by lane, rank, run_at, id limit :most
) sample group by queue, task, state, lane

-- name: sample_open_lanes
-- The first open lane of each queue.
with recursive head (queue) as (
    select (select queue from {lane} where gate is null order by queue limit 1)
    union all
    select (select queue from {lane} where gate is null and queue > head.queue order by queue limit 1)
    from head where head.queue is not null
)
select queue, task, case when {@has_copy_flow} then 'copy' else 'ready' end, (
    select count(*) from (
        select 1 from {job} where state = 'ready' and lane = first_job.lane order by rank, run_at, id limit :most
    ) counted
), run_at
from {job} first_job where id {among}(
    select (
        select id from {job} where state = 'ready'
            and lane = (select id from {lane} where gate is null and queue = head.queue order by task, rank limit 1)
        order by rank, run_at, id limit 1
    ) from head
){once}

-- name: sample_scheduled
select queue, '', 'scheduled', count(*), 0 from (
    select queue from {job} where state = 'scheduled' order by run_at limit :most
) sample group by queue

-- name: sample_blocked
select queue, '', 'blocked', count(*), 0 from (
    select queue from {job} where state = 'blocked' order by queue limit :most
) sample group by queue

-- name: sample_running
select queue, tenant, 'running', count(*), 0 from (
    select queue, tenant from {job} where state = 'running' order by lease limit :most
) sample group by queue, tenant

-- name: state_or_replayed
case when state = 'failed' and {@is_replayed} then 'replayed' else state end as outcome

-- name: sample_failed
select queue, tenant, outcome, count(*), 0 from (
    select queue, tenant, {@state_or_replayed} from {history} where state between 'failed' and 'failed' and state <> 'completed'
    order by state desc, id desc limit :most
) sample group by queue, tenant, outcome

-- name: tenant_jobs
select queue, task, {@state_or_copy}, case when state = 'ready' then lane end as lane, run_at from {job}
where tenant between :tenant and :tenant and tenant <> ''

-- name: sample_tenant
{@sample_columns} from ({@tenant_jobs} order by tenant, id limit :most) sample group by queue, task, state, lane

-- name: sample_tenant_newest
{@sample_columns} from ({@tenant_jobs} order by tenant desc, id desc limit :most) sample
group by queue, task, state, lane

-- name: sample_tenant_history
select queue, '', outcome, count(*), 0 from (
    select queue, {@state_or_replayed} from {history} where tenant between :tenant and :tenant and tenant <> ''
    order by tenant desc, id desc limit :most
) sample group by queue, outcome

-- name: sample_without_tenant
select queue, task, case
    when tenant <> '' then 'other'
    when state = 'ready' and {@gate_of_sample} <> '' then 'blocked' else state
end, count(*), min(run_at)
from (select queue, task, tenant, {@state_or_copy}, lane, run_at from {job} order by id limit :most) sample
group by queue, task, tenant, state, lane

-- name: sample_history
select distinct queue from (select queue from {history} order by id desc limit :most) sample
