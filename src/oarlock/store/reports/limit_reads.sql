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
