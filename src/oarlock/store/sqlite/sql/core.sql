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
    exists (select 1 from {hint} where at <= {now} and kind in ('limit', 'release')),
    exists (select 1 from {hint} where at <= {now} and kind not in ('limit', 'release')),
    exists (select 1 from {lane} indexed by {lane_by_task} where gate is null)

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

-- name: jobs_of_streams
select json_group_array(json_array(json_extract(given.value, '$[0]'), rank, run_at, j.id))
from json_each(:ranges) given cross join {job} j
where j.id in (
    select id from {job}
    where state = 'ready' and lane is null
        and queue = json_extract(given.value, '$[1][0]') and task = json_extract(given.value, '$[1][1]')
        and rank between json_extract(given.value, '$[1][2]') and json_extract(given.value, '$[1][3]')
    order by rank, run_at, id limit :depth
) and not exists (select 1 from {pause} where queue = json_extract(given.value, '$[1][0]') and tenant = '')

-- name: claim_columns
-- Most jobs differ only in id, due time and arguments, and only the others are described in full.
json_group_array(id), json_group_array(cast(run_at * 1000000 as integer)),
group_concat(case when length(args) <= :inline_bytes then args else '' end, char(30)),
group_concat(case
    when claim > 0 or attempts > 0 or rank <> :rank or tenant <> '' or crashes > 0 or retention = 0
        or coalesce(timeout, expires_at, parent_id, meta) is not null
    then json_array(
        id, claim + 1, attempts + 1, rank, run_at, 0, tenant, timeout, expires_at, crashes,
        json(case when retention = 0 then 'true' else 'false' end), parent_id, meta
    )
end)

-- name: read_stream
select {@claim_columns} from (
    select * from {job}
    where state = 'ready' and lane is null and queue = :queue and task = :task and rank between :rank and :last_rank
        and not exists (select 1 from {pause} where queue = :queue and tenant = '')
    order by rank, run_at, id limit :count
)

-- name: read_chosen
select {@claim_columns} from {job} where id in bigint[:ids]

-- name: mark_running
update {job}
set state = 'running', lease = :lease, claim = claim + 1, attempts = attempts + 1, started_at = :now
where id in bigint[:ids]

-- name: claim_conditions
-- Under the lock, which may be long in coming.
select {now}, exists (select 1 from {pause} where tenant <> '') {lock}

-- name: archivable
select json_group_array(id), count(coalesce(key, parent_id)), max(flow glob '{"limits":*') from {job}
where id in bigint[:ids] and claim = :claim
    and case when :completing then lease is not null and not cancelling and retention is not 0 else true end {lock}

-- name: hint_followers
-- For the successors and the parents of finished jobs.
insert into {hint} (at, kind, subject)
select {now}, 'key', tenant || char(31) || key from {history} h
where id in bigint[:ids] and exists (select 1 from {job} indexed by {job_by_key} where key = h.key and tenant = h.tenant)
union
select {now}, 'child_ended', parent_id from {history} where id in bigint[:ids] and +parent_id is not null

-- name: flows_of_finished
select json_group_array(json_array(flow, tenant, json(ids))) from (
    select flow, tenant, json_group_array(id) as ids from {history}
    where id in bigint[:ids] and flow glob '{"limits":*' group by lane
)

-- name: leave_lines
delete from {line} where (limit_id, job_id) in (select * from rows(:places as limit_id text, job_id bigint))

-- name: archive
insert into {history} (
    id, rank, run_at, created_at, finished_at, claim, attempts, crashes, started_at, delete_at, state,
    queue, task, tenant, args, result, reason, timeout, retention, retry, dead_letter, key, lane, flow,
    parent_id, meta, last_error
)
select
    j.id, rank, run_at, created_at, {now}, claim, attempts, crashes, started_at,
    case when :state <> 'failed' and parent_id is null then {now} + coalesce(retention, 604800) end,
    :state, queue, task, tenant, args, case when :state = 'completed' then body.value end, :reason,
    timeout, retention, retry, dead_letter, j.key, lane, flow, parent_id, meta,
    case when :state = 'completed' then last_error else coalesce(nullif(body.value, ''), last_error) end
from json_each(:bodies) body cross join {job} j on j.id = cast(body.key as integer)

-- name: delete_live
delete from {job} where id in bigint[:ids]

-- name: steps_by_state
{workflow_step} s indexed by {workflow_step_running}
