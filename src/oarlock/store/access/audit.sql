-- name: add_audit_summary
insert into {audit_entry} (at, actor, tenant, action) values ({now}, :actor, :tenant, :action)

-- name: add_audit_of_jobs
insert into {audit_entry} (at, actor, tenant, job_id, action)
select {now}, :actor, :tenant, id, :action from rows(:ids as id bigint) given

-- name: prune_audit
-- Ids rise with `at`, so only the first rows are looked at.
delete from {audit_entry} where id {among}(
    select id from {audit_entry}
    where id between (select min(id) from {audit_entry}) and (select min(id) from {audit_entry}) + :count
        and at < {now} - :retention
    {lock_or_skip}
){once}

-- name: audit_columns
select id, at, actor, tenant, action from {audit_entry}

-- name: audit_of_job
{@audit_columns} where job_id = :id order by job_id desc, id desc limit :count

-- name: audit_summaries
{@audit_columns} where job_id is null and id < :before order by job_id desc, id desc limit :count

-- name: audit_summaries_of_tenant
{@audit_columns} where job_id is null and tenant = :tenant and id < :before order by id desc limit :count
