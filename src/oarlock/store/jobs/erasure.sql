-- name: of_tenant
tenant = :tenant and tenant <> ''

-- name: begins_with_tenant
substr(id, 1, length(cast(:prefix as text))) = :prefix

-- name: tenant_jobs_by_state
select state, count(*) from {job} where {@of_tenant} group by state
union all
select state, count(*) from {history} where {@of_tenant} group by state

-- name: tenant_leftovers
select
    (select count(*) from {schedule} where {@of_tenant}),
    (select count(*) from {limiter} where {@begins_with_tenant}),
    (select count(*) from {pause} where {@of_tenant}),
    (select count(*) from {stream_value} where job_id in (
        select id from {job} where {@of_tenant} union all select id from {history} where {@of_tenant}
    ))

-- name: tenant_rollups
select count(*) from {rollup} where span in bigint[:spans] and {@of_tenant}

-- name: tenant_live_jobs
select id from {job} where {@of_tenant} and (lease is not null) = :running order by id limit :count

-- name: tenant_ended_jobs
select id from {history} where {@of_tenant} order by id limit :count

-- name: tenant_ended_lately
select 1 from {history} where {@of_tenant} and started_at is not null and finished_at > {now} - :seconds limit 1

-- name: erase_schedules
delete from {schedule} where {@of_tenant}

-- name: erase_subscription
delete from {subscription} where event = :event and task = :task

-- name: erase_keys
delete from {job_key} where {@of_tenant} and not exists (select 1 from {job} where id = job_id)

-- name: erase_lanes
delete from {lane} where {@of_tenant}

-- name: erase_limits
delete from {limiter} where {@begins_with_tenant}

-- name: erase_hints
delete from {hint} where kind in ('key', 'limit') and substr(subject, 1, length(cast(:prefix as text))) = :prefix

-- name: erase_pauses
delete from {pause} where {@of_tenant}

-- name: erase_rollups
delete from {rollup} where span in bigint[:spans] and {@of_tenant}

-- name: erase_audit_of_jobs
delete from {audit_entry} where job_id in bigint[:ids]

-- name: erase_audit
delete from {audit_entry} where {@of_tenant}
