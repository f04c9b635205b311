-- name: move_followers_to_lane
update {job} set lane = :lane where tenant || '' = :tenant and id {among}(
    select id from {job}
    where state = 'ready' and lane is null and queue = :queue and task = :task and rank = :rank and run_at >= :run_at
    order by run_at, id limit :count {lock_or_skip}
){once}
returning id

-- name: pending_work
-- One statement, so that a job passing from one state to the next is seen in one of them.
select distinct queue, task, tenant, flow, '', 'running' from {job} where state = 'running'
union all
select distinct queue, task, tenant, flow, '', 'ready' from {job} where state = 'ready' and lane is null
union all
select distinct queue, task, tenant, flow, '', 'ready' from {job} where state = 'scheduled' and run_at <= {now}
union all
select distinct queue, task, tenant, flow, id, 'ready' from {lane}
where gate is null or gate = '' or gate in (select subject from {hint} where at <= {now} + :horizon)
union all
-- A parent's wake-up that met a lock has been put off for a moment, and may yet make a job ready.
select '', '', '', null, '', 'hint' from (
    select 1 from {hint}
    where at <= {now} + 0.06 and (at <= {now} or kind in ('child_ended', 'suspended', 'signalled', 'undo', 'pause_over')) limit 1
) due
