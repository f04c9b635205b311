-- name: server_secret
select value from {server_secret} where name = :name

-- name: add_server_secret
insert into {server_secret} (name, value) values (:name, :value) on conflict do nothing

-- name: leased_details
select id, created_at, retry, last_error, meta from {job} where id in bigint[:ids]

-- name: move_to_lease
update {job} set lease = :lease where id in bigint[:ids]

-- name: lock_claims
select id, claim, lease from {job} where id in bigint[:ids] order by id {lock}

-- name: job_statuses
select id, state, attempts, parent_id from {job} where id in bigint[:ids]
union all
select id, state, attempts, parent_id from {history} where id in bigint[:ids]

-- name: waiting_of_tenant
select count(*) from (
    select 1 from {job} where tenant = :tenant and tenant <> '' and lease is null limit :most
) waiting

-- name: queue_policies
select name, retry, timeout, retention from {queue}

-- name: has_idempotency_key
select 1 from {job_key} where key = :key and kind = 'idempotency' and tenant = :tenant
