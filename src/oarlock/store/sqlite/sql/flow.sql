-- name: announce
-- One job of each lane will do: the one with the best rank. The trigger would leave a lane that is open at that rank as it is.
insert into {announce} select id from (
    select id, lane, min(rank) as rank from {job} where id in bigint[:ids] and state = 'ready' group by lane
) best
where not exists (select 1 from {lane} where id = best.lane and gate is null and rank <= best.rank)

-- name: has_labels
case when instr(flow, '"labels":[') then
    not exists (select 1 from json_each(flow, '$.labels') where value in text[:excluded])
    and (select count(*) from json_each(flow, '$.labels') where value in text[:required]) = json_array_length(:required)
else :required = '[]' end

-- name: lane_is_served
-- The twin of `lanes.may_serve`, for an open lane of a queue and tenant that are not paused.
gate is null and queue = :queue and not exists (select 1 from {pause} where queue in (:queue, '') and tenant in ('', l.tenant))
and case when id glob '[*]*' then :mark = '' or substr(id, -length(:mark)) <> :mark else {@has_labels} end
and case when instr(flow, '"encryption_key":') then json_extract(flow, '$.encryption_key') in text[:keys] else true end

-- name: next_lane_stream
select rank, opened_at from {lane} l where task = :task and rank > :rank and {@lane_is_served}
order by rank, opened_at limit 1

-- name: next_lane_task
select queue, task from {lane} where rowid = coalesce(
    (select rowid from {lane} where gate is null and queue = :queue and task > :task order by task limit 1),
    (select rowid from {lane} where gate is null and queue > :queue order by queue, task limit 1)
)

-- name: open_lanes_of_streams
select json_group_array(json_array(json_extract(given.value, '$[0]'), rank, opened_at, found.rowid))
from json_each(:ranges) given cross join {lane} found
where found.rowid in (
    select rowid from {lane} l
    where task = json_extract(given.value, '$[1][0]')
        and rank between json_extract(given.value, '$[1][1]') and json_extract(given.value, '$[1][2]') and {@lane_is_served}
    order by rank, opened_at limit :depth
)

-- name: lanes_at_rank
{lane} l indexed by {lane_by_group} where rank = :rank and task in text[:tasks] and {@lane_is_served}

-- name: groups_in_turn
-- One index descent for each group, however many lanes it has.
with recursive found (name, n) as (
    select (select group_name from {@lanes_at_rank} and group_name >= :first order by group_name limit 1), 1
    union all
    select (select group_name from {@lanes_at_rank} and group_name > found.name order by group_name limit 1), n + 1
    from found where found.name is not null and n < :count
)
select json_group_array(name) from found where name is not null

-- name: lanes_as_json
json_group_array(json_array(id, rank, task, tenant, group_name, flow))

-- name: lanes_of_groups
select {@lanes_as_json} from (
    select found.* from json_each(:groups) given cross join {lane} found
    where found.rowid in (select rowid from {@lanes_at_rank} and group_name = given.value order by opened_at limit :depth)
    order by opened_at
)

-- name: read_lanes
select {@lanes_as_json} from (select * from {lane} where rowid in bigint[:rowids] order by opened_at)

-- name: jobs_of_lanes
select json_group_array(json_array(
    json_extract(given.value, '$[0]'), rank, run_at, j.id, case when :mark = '' then true else {@has_labels} end
))
from json_each(:ranges) given cross join {job} j
where j.id in (
    select id from {job} where state = 'ready' and lane = json_extract(given.value, '$[1]') and rank <= :rank_limit
    order by rank, run_at, id limit :depth
)

-- name: first_of_lanes
select json_group_array(json_array(json_extract(given.value, '$[0]'), rank, run_at, j.id))
from json_each(:ranges) given cross join {job} j
where j.id = (
    select id from {job} where state = 'ready' and lane = json_extract(given.value, '$[1]') order by rank, run_at, id limit 1
)

-- name: line_heads
-- Those that are ready.
select json_group_array(json_array(given.value, j.id, lane, run_at, flow)) from json_each(:ids) given cross join {job} j
where j.id = (select min(job_id) from {line} where limit_id = given.value) and state = 'ready'

-- name: empty_lines
select value from json_each(:ids) where not exists (select 1 from {line} where limit_id = value)

-- name: move_lanes
update {lane} set
    rank = given.rank, turn_at = coalesce(given.turn_at, {lane}.turn_at), opened_at = given.opened_at, gate = given.gate,
    job_id = given.job_id
from rows(:lanes as id text, rank bigint, turn_at real, opened_at real, gate text, job_id bigint) given where {lane}.id = given.id

-- name: closed_lanes
select json_group_array(json_array(json_extract(given.value, '$[0]'), rank, turn_at, job_id, found.rowid))
from json_each(:ranges) given cross join {lane} found
where found.rowid in (
    select rowid from {lane} where gate = json_extract(given.value, '$[1]') order by rank, turn_at, job_id limit :depth
)

-- name: flows_of_closed_lanes
select flow, tenant from {lane} where gate = :id order by rank, turn_at, job_id limit :count

-- name: lane_is_behind
select 1 from {lane} l cross join {lane} closed
where l.id = :lane and closed.gate = :id and (closed.rank, closed.turn_at, closed.job_id) < (l.rank, l.turn_at, l.job_id)
limit 1

-- name: open_lanes
update {lane} set gate = null, opened_at = :now where rowid in bigint[:rowids]

-- name: read_limits
select json_group_array(json_array(
    id, bound, override, running, changed_at, waiting_rank is not null, json(coalesce(starts, '[]')),
    paused_until > {now}, has_costs
)) from {limiter} where id in text[:ids] {lock}

-- name: save_limits
insert into {limiter} (id, bound, running, waiting_rank, starts, idle_at, has_costs, changed_at)
select *, :now from rows(:limits as
    id text, bound text, running bigint, waiting_rank bigint, starts text, idle_at real, has_costs boolean)
where true on conflict (id) do update set
    bound = excluded.bound, running = excluded.running, waiting_rank = excluded.waiting_rank, starts = excluded.starts,
    idle_at = excluded.idle_at, has_costs = excluded.has_costs, changed_at = excluded.changed_at

-- name: take_limit_hints
delete from {hint} where id in (
    select id from {hint} where at <= {now} and kind in ('limit', 'release') order by at limit :count
)
returning kind, subject

-- name: lock_limits
select id, bound, override, paused_until from {limiter} where id in text[:ids] {lock}

-- name: lock_audit
select 1 {lock}

-- name: forget_idle_limits
delete from {limiter} where id in (
    select id from {limiter} where {@limit_is_idle} and idle_at <= {now} - :linger limit :count
)

-- name: separator_in_id
instr(id, char(31))

-- name: key_holders
select {@key_holder_columns} from rows(:keys as tenant text, key text) given
cross join {job} j indexed by {job_by_key} on j.key = given.key and j.tenant = given.tenant
where blocked_on is not 'cancel' {lock}

-- name: claim_key
-- With one writer at a time, a key needs no row for producers to lock.
delete from {job_key} where false
