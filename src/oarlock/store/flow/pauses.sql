-- name: pause_holds
(until is null or until > {now})

-- name: pauses
select queue, tenant from {pause} where {@pause_holds}

-- name: pauses_described
select queue, tenant, until, by_tenant from {pause} where {@pause_holds} order by queue, tenant

-- name: pause
-- A tenant changes only a pause of its own, or one that is over.
insert into {pause} as old (queue, tenant, until, by_tenant) values (:queue, :tenant, :until, :by_tenant)
on conflict (queue, tenant) do update set until = excluded.until, by_tenant = excluded.by_tenant
where (old.by_tenant or not excluded.by_tenant or old.until <= {now})
    and (coalesce(old.until, 0) <> coalesce(excluded.until, 0) or old.by_tenant <> excluded.by_tenant)
returning queue

-- name: extend_pause
insert into {pause} as old (queue, tenant, until) values (:queue, :tenant, :until)
on conflict (queue, tenant) do update set until = excluded.until, by_tenant = false where old.until < excluded.until
returning queue

-- name: resume
delete from {pause} where queue = :queue and tenant = :tenant and (by_tenant or not :by_tenant) returning until

-- name: drop_ended_pauses
delete from {pause} where (queue, tenant) in (select queue, tenant from {pause} where until <= {now} {lock_or_skip})

-- name: any_ended_pause
select 1 from {pause} where until <= {now} limit 1
