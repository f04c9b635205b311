-- name: is_troubled
-- Spelled as in the index job_troubled.
(last_error is not null or substr(meta, 1, 17) = '{"dead_letter_of"')

-- name: is_gated
(state = 'ready' and lane is not null and coalesce((select gate <> '' from {lane} l where l.id = listed.lane), false))

-- name: checkpoints_shown
select name, kind, case when length(value) <= :longest then value end
from {checkpoint} where job_id = :id order by name limit :count

-- name: awaited_shown
select awaited_id from {awaited}
where job_id = :id and (select 1 from {job} where id = awaited_id) is not null order by awaited_id limit :count

-- name: is_suspended
select 1 from {job} where id = :id and suspended

-- name: lease_kind
select kind from {lease} where id = :id

-- name: queues_leased_remotely
select (select queue from {job} where state = 'running' and lease = held.id limit 1)
from (select id, kind from {lease} order by id desc limit :count) held where kind = 'remote'

-- name: limiters_between
select id, declared, override, starts from {limiter} where id >= :first and id <= :last order by id limit :count

-- name: lanes_behind_limit
select id from {lane} where gate = :id order by rank, turn_at limit :count

-- name: count_in_lanes
select count(*) from (
    select 1 from {job} where state = 'ready' and lane is not null and lane in text[:lanes] order by lane limit :count
) counted

-- name: failed_line_heads
select limit_id, head from (
    select id as limit_id, (select job_id from {line} where limit_id = named.id order by job_id limit 1) as head
    from {limiter} named where id >= :first and id <= :last order by id limit :count
) heads
where (select state from {history} where id = head) = 'failed'

-- name: any_imported
-- A SQLite file keeps its own identity there too.
select 1 from {imported} where origin <> 'sqlite' limit 1
