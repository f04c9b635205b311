-- name: key_holder_columns
j.tenant, j.key, j.id, j.lease is not null or j.suspended, coalesce(j.blocked_on = 'key', false)

-- name: claim_key
insert into {job_key} (tenant, kind, key, job_id) values (:tenant, 'key', :key, :job_id)
on conflict (key, kind, tenant) do update set job_id = excluded.job_id

-- name: key_rows
select tenant, key from rows(:keys as tenant text, key text) given
where (select 1 from {job_key} where key = given.key and kind = 'key' and tenant = given.tenant) is not null

-- name: set_arguments
update {job} set args = :args where id = :id
