-- name: lane_columns
lane.id, lane.rank, lane.turn_at, lane.queue, lane.task, lane.tenant, lane.group_name, lane.labels, lane.gate,
lane.flow

-- name: open_to_claimer
-- Labels are stored with a separator on each side, as they are given here.
lane.gate is null and lane.queue = :queue
and (:any_task or lane.task in text[:tasks])
and (:no_pauses or not lane.tenant in text[:paused_tenants])
and (:no_labels or not exists (
    select 1 from rows(:labels as label text, wanted boolean) given
    where (replace(lane.labels, label, '') <> lane.labels) <> wanted
))

-- name: is_paused
-- Asked again at the claim, as a pause may be newer than the claimer's survey.
exists (select 1 from {pause} where queue = lane.queue and tenant in ('', lane.tenant) limit 1 offset 0)

-- name: queues_with_open_lanes
with recursive found (queue) as (
    select (select queue from {lane} where gate is null order by queue limit 1)
    union all
    select (select queue from {lane} where gate is null and queue > found.queue order by queue limit 1)
    from found where found.queue is not null
)
select queue from found where queue is not null

-- name: best_open_rank
select rank from {lane} lane where {@open_to_claimer} order by rank limit 1

-- name: groups_in_turn
-- One index descent for each group, however many lanes it has.
with recursive found (name, n) as (
    select (
        select group_name from {lane} lane where {@open_to_claimer} and rank = :rank and group_name >= :first
        order by group_name limit 1
    ), 1
    union all
    select (
        select group_name from {lane} lane where {@open_to_claimer} and rank = :rank and group_name > found.name
        order by group_name limit 1
    ), n + 1
    from found where found.name is not null and n < :count
)
select name from found where name is not null

-- name: lock_lanes_set_aside
-- The limit keeps the outer conditions from choosing the index.
select {@lane_columns} from (select * from {lane} where id in text[:ids] limit :count {lock_or_skip}) lane
where {@open_to_claimer} and rank = :rank and not {@is_paused}

-- name: lock_lanes
select {@lane_columns} from {lane} lane where id in text[:ids] {lock_or_skip}

-- name: add_lanes
-- Left to `on conflict`, a lane that another worker has changed would make this wait for its commit.
insert into {lane} (id, rank, turn_at, queue, task, tenant, group_name, labels, gate, flow)
select * from rows(:lanes as id text, rank bigint, turn_at double precision, queue text, task text,
    tenant text, group_name text, labels text, gate text, flow text) given
where (select 1 from {lane} where id = given.id) is null
on conflict do nothing returning id

-- name: drop_lanes
delete from {lane} where id in text[:ids]

-- name: open_lanes
update {lane} set gate = null where id {among}(select id from {lane} where id in text[:ids] {lock_or_skip}){once}
returning id

-- name: lock_limiters
select
    id, declared, override, starts, lap_lane is not null
from {limiter} where id in text[:ids] {lock_or_skip}

-- name: lock_limiter_ids
select id from {limiter} where id in text[:ids] {lock_or_skip}

-- name: limiters_to_wake
-- Those that a lane waits for, and those that may have fallen idle.
select id from rows(:limits as id text) given
where (select 1 from {lane} where gate = given.id limit 1) is not null or (
    select 1 from {limit_lane} used
    where limit_id = given.id and (select gate is null from {lane} where id = used.lane) limit 1
) is null

-- name: existing_limiters
select id from {limiter} where id in text[:ids]

-- name: add_limiters
insert into {limiter} (id) select id from rows(:limiters as id text) given where true
on conflict do nothing returning id

-- name: save_limiters
insert into {limiter} (id, declared, starts, lap_lane, lap_concurrency)
select
    id, declared, starts,
    case when lap_lane is not null and (select 1 from {lane} where gate = given.id limit 1) is null
        then (select id from {lane} where id = given.lap_lane)
    end,
    lap_concurrency
from rows(:limiters as id text, declared text, starts text, lap_lane text, lap_concurrency bigint) given where true
on conflict (id) do update set
    declared = excluded.declared, starts = excluded.starts,
    lap_lane = excluded.lap_lane, lap_concurrency = excluded.lap_concurrency

-- name: drop_limiters
delete from {limiter} where id in text[:ids]

-- name: running_in_lane
(select count(*) from {job} where lease is not null and lane = used.lane)

-- name: count_running
select limit_id, lane, {@running_in_lane} from {limit_lane} used where limit_id in text[:ids]

-- name: add_limit_lanes
insert into {limit_lane} (limit_id, lane) select * from rows(:pairs as limit_id text, lane text) given

-- name: drop_limit_lane
delete from {limit_lane} where limit_id = :limit_id and lane = :lane

-- name: drop_lanes_of_limits
delete from {limit_lane} where limit_id in text[:ids]

-- name: join_lines
insert into {line} (limit_id, job_id) select * from rows(:places as limit_id text, job_id bigint) given
where true on conflict do nothing

-- name: leave_line
delete from {line} where limit_id = :limit_id and job_id = :job_id

-- name: line_heads
select given.id, (select job_id from {line} where limit_id = given.id order by job_id limit 1)
from rows(:limits as id text) given

-- name: lanes_of_jobs
select state, lane from {job} where id in bigint[:ids]

-- name: existing_lanes
select id from {lane} where id in text[:ids]

-- name: lock_line_heads
select id, state, lane, run_at from {job} where id in bigint[:ids] {lock_or_skip}

-- name: await_limiter
insert into {limiter} (id) values (:id) on conflict (id) do update set id = excluded.id
returning id, declared, override, starts

-- name: override_limiter
update {limiter} set override = :override, lap_lane = null where id = :id

-- name: describe_limiters
select
    id, declared, override, starts,
    (select coalesce(sum({@running_in_lane}), 0) from {limit_lane} used where limit_id = named.id),
    (
        select coalesce(sum((select count(*) from {job} where state = 'ready' and lane = gated.id)), 0)
        from {lane} gated where gate = named.id
    ),
    (select min(job_id) from {line} where limit_id = named.id)
from (select *, {@separator_in_id} as cut from {limiter}) named
where substr(id, cut + 1, length(cast(:prefix as text))) = :prefix
    and (:any_tenant or rtrim(substr(id, 1, cut), :separator) = :tenant)
order by substr(id, 1, cut), id limit :count
