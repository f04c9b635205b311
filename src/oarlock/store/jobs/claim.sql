-- name: now_running
state = 'running', lease = :lease, claim = claim + 1, attempts = attempts + 1, started_at = {now}

-- name: is_linked
(
    key is not null or parent_id is not null or coalesce(retention = 0, false)
    or coalesce(flow like '%"ordered":%' or flow like '{"workflow":%', false)
)

-- name: claim_columns
id, claim, attempts, rank, run_at, 0, tenant, timeout, expires_at, crashes,
{@is_linked},
parent_id, meta, queue, task, case when length(args) <= :inline_bytes then args else '' end

-- name: take_jobs
update {job} set {@now_running} where id in bigint[:ids] returning {@claim_columns}

-- name: arguments_of
select id, args from {job} where id in bigint[:ids]

-- name: pauses
select queue, tenant from {pause}

-- name: move_to_lane
update {job} set lane = :lane where id = :id and claim = :claim

-- name: move_followers_to_lane
update {job} set lane = :lane where tenant || '' = :tenant and id {among}(
    select id from {job}
    where state = 'ready' and lane is null and queue = :queue and task = :task and rank = :rank and run_at >= :run_at
    order by run_at, id limit :count {lock_or_skip}
){once}

-- name: open_lease
insert into {lease} (kind, period, started_at, renewed_at, about)
values (:kind, :period, {now}, {now}, :about)
returning id

-- name: renew_leases
update {lease} set renewed_at = {now} where id in bigint[:ids] returning id

-- name: overdue_leases
select id, kind, period, renewed_at from {lease} where renewed_at + period < {now}

-- name: reap_lease
delete from {lease} where id {among}(
    select id from {lease} where id = :id and renewed_at = :renewed_at {lock_or_skip}
){once}
returning id

-- name: close_lease
delete from {lease} where id = :id

-- name: claims_of_lease
select id, claim, attempts from {job} where state = 'running' and lease = :lease

-- name: cancelling_under_lease
select id from {job} where cancelling and lease = :lease

-- name: remote_leases
select id from {lease} where id in bigint[:ids] and kind = 'remote'

-- name: pending_work
-- One statement, so that a job passing from one state to the next is seen in one of them.
select distinct queue, task, tenant, flow, 'running' from {job} where state = 'running'
union all
select distinct queue, task, tenant, flow, 'ready' from {job} where state = 'ready' and lane is null
union all
select distinct queue, task, tenant, flow, 'ready' from {job} where state = 'scheduled' and run_at <= {now}
union all
select distinct queue, task, tenant, flow, 'ready' from {lane}
where gate is null or gate = '' or gate in (select subject from {hint} where at <= {now} + :horizon)
union all
-- A parent's wake-up that met a lock has been put off for a moment, and may yet make a job ready.
select '', '', '', null, 'hint' from (
    select 1 from {hint}
    where at <= {now} + 0.06 and (at <= {now} or kind in ('child_ended', 'suspended', 'signalled')) limit 1
) due
