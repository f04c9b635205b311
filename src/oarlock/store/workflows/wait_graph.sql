-- name: waiting_among
select id, blocked_on, tenant, key, flow from {job} where id in bigint[:ids] and lease is null and not cancelling

-- name: first_in_lines
select given.id, (select min(job_id) from {line} where limit_id = given.id) from rows(:lines as id text) given

-- name: may_wait
(blocked_on is not null or flow like :pattern or id = :blocker)

-- name: gathered_that_may_wait
select job_id, awaited_id from (select * from {awaited} where job_id in bigint[:ids] limit :count) gathered
where (select {@may_wait} from {job} where id = awaited_id)

-- name: steps_that_may_wait
select parent_id, id from (select parent_id, id, blocked_on, flow from {job} where parent_id in bigint[:ids] limit :count) steps
where {@may_wait}

-- name: members_that_may_wait
select id from (select id, blocked_on, flow from {job} where parent_id = :id order by id limit :count) oldest
where {@may_wait}
union
select id from {job} where id = :blocker and parent_id + 0 = :id

-- name: flow_at_claim
select flow, tenant from {job} where id = :id and claim = :claim and lease is not null

-- name: limit_overrides
select id, override from {limiter} where id in text[:ids]

-- name: can_be_waited_for
-- Other than by a gatherer that is not its parent. Such a gatherer polls, and so looks for cycles itself.
(parent_id is not null or key is not null or flow like '%"ordered":%')

-- name: suspects_among
select id from {job} j
where id in bigint[:ids] and case
    when blocked_on is null and lease is null then {@can_be_waited_for}
    when blocked_on in ('key', 'steps') then {@can_be_waited_for}
    when blocked_on = 'children' then {@can_be_waited_for} or (
        select true from {awaited}
        where job_id = j.id and (select coalesce(parent_id, 0) <> j.id from {job} where id = awaited_id) limit 1
    )
end

-- name: suspects_of_keys
-- A key has at most one successor. Only its parent or its line can wait for it, besides a gatherer that polls.
select id from (
    select (
        select id from {job} where key = given.key and tenant = given.tenant and blocked_on = 'key'
            and (parent_id is not null or flow like '%"ordered":%') limit 1
    ) as id from rows(:keys as tenant text, key text) given
) found where id is not null

-- name: blocked_line_heads
select head from (
    select (select min(job_id) from {line} where limit_id = stalled.id) as head from {limiter} stalled
    where running = 0 and waiting_rank is not null and bound like '%"ordered":%'
) heads
where (select blocked_on in ('key', 'children') from {job} where id = head)

-- name: blocked_by_jobs
select id from {job} where state = 'blocked' and blocked_on in ('key', 'children') limit :count

-- name: lines_held_by_failures
select limit_id, head, behind from (
    select limit_id, min(job_id) as head, count(*) - 1 as behind from {line} group by limit_id
) heads
where behind > 0 and (select state = 'failed' from {history} where id = head)
order by behind desc, limit_id
