-- name: jobs_with_keys
select tenant, key, id, lease is not null or suspended, blocked_on from {job}
where key in text[:keys] and coalesce(blocked_on, '') <> 'cancel'

-- name: claim_key
insert into {job_key} (tenant, kind, key, job_id) values (:tenant, 'key', :key, :job_id)
on conflict (key, kind, tenant) do update set job_id = excluded.job_id

-- name: key_rows
select tenant, key from {job_key} where key in text[:keys] and kind = 'key'

-- name: lock_key_rows
select tenant, key from {job_key} where key in text[:keys] and kind = 'key' {lock_or_skip}

-- name: drop_key
delete from {job_key}
where key = :key and tenant = :tenant and (kind = 'key' or (kind = 'throttle' and job_id is null))
