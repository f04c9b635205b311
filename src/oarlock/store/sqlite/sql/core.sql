-- name: begin
begin immediate

-- name: begin_migration
begin immediate

-- name: has_schema
select exists (select 1 from sqlite_master where name = '{migration}')

-- name: hold_lease
select id from {lease} where id = :lease

-- name: has_label
exists (select 1 from json_each(flow, '$.labels') where value = :label)

-- name: agenda
select
    {now},
    (select min(run_at) from {job} where state = 'scheduled'),
    (select min(at) from {hint}),
    exists (select 1 from {lane} indexed by {lane_open} where gate is null)

-- name: next_stream
-- A row-value comparison would step through every row that equals it, so each case has its own search.
select queue, task, rank, run_at, id from {job} where id = coalesce(
    (select id from {job} where state = 'ready' and lane is null and queue = :queue and task = :task
        and rank > :rank order by rank, run_at, id limit 1),
    (select id from {job} where state = 'ready' and lane is null and queue = :queue
        and task > :task order by task, rank, run_at, id limit 1),
    (select id from {job} where state = 'ready' and lane is null
        and queue > :queue order by queue, task, rank, run_at, id limit 1)
)

-- name: read_stream
select rank, run_at, id from {job}
where state = 'ready' and lane is null and queue = :queue and task = :task and rank between :rank and :last_rank
    and not exists (select 1 from {pause} where queue = :queue and tenant = '')
order by rank, run_at, id limit :count {lock}

-- name: any_tenant_paused
select exists (select 1 from {pause} where tenant <> '')

-- name: archive
insert into {history} (
    id, rank, run_at, created_at, finished_at, claim, attempts, crashes, started_at, delete_at, state,
    queue, task, tenant, args, result, reason, timeout, retention, retry, dead_letter, key, lane, flow,
    parent_id, meta, last_error
)
select
    j.id, rank, run_at, created_at, {now}, j.claim, attempts, crashes, started_at,
    case when :state <> 'failed' and parent_id is null then {now} + coalesce(retention, 604800) end,
    :state, queue, task, tenant, args, case when :state = 'completed' then body end, :reason,
    timeout, retention, retry, dead_letter, key, lane, flow, parent_id, meta,
    case when :state = 'completed' then last_error else coalesce(nullif(body, ''), last_error) end
from rows(:jobs as id bigint, claim integer, body text) given cross join {job} j on j.id = given.id
where j.claim = given.claim and not (:plain_only and (
    lease is null or cancelling or coalesce(key, flow, parent_id, nullif(retention = 0, 0)) is not null
))
returning id

-- name: delete_live
delete from {job} where id in bigint[:ids]
