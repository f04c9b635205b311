-- name: open_lease
insert into {lease} (kind, period, started_at, renewed_at, about, schema_version)
values (:kind, :period, {now}, {now}, :about, 2)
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

-- name: live_workers
select about from {lease} where kind = 'worker' and renewed_at + period >= {now}
