-- name: failed_line_heads
select limit_id, head from (
    select id as limit_id, (select job_id from {line} where limit_id = named.id order by job_id limit 1) as head
    from {limiter} named where id >= :first and id <= :last order by id limit :count
) heads
where (select state from {history} where id = head) = 'failed'

-- name: limits_between
select {@limit_columns}, (
    select count(*) from (
        select 1 from {job} where state = 'ready' and lane is not null
            and lane {among}(select id from {lane} where gate = named.id order by rank, turn_at limit :most){once}
        order by lane limit :most
    ) counted
)
from {limiter} named where id >= :first and id <= :last and {@limit_is_shown}
    and substr(id, {@separator_in_id} + 1, length(cast(:prefix as text))) = :prefix
order by id limit :count

-- name: gates_by_queue
select distinct queue, gate from (
    select queue, tenant, gate from {lane} where gate is not null and gate > '' order by gate limit :count
) closed
where :tenant in ('', tenant) order by queue, gate

-- name: limit_timer
select min(at) from (select at, kind, subject from {hint} where at > {now} order by at limit :count) timers
where kind = 'limit' and subject = :id
