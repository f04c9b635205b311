-- name: graphile_installation
-- Tells one installation from another, whatever its schema or database is called.
select cast(extract(epoch from min(ts)) as text) from {migrations}

-- name: graphile_activity
-- A worker keeps one connection for listening, and never sends anything else on it.
select
    (select count(*) from pg_stat_activity where datname = current_database() and query like 'LISTEN "jobs_insert"%'),
    (select count(*) from {_private_jobs} where locked_at > now() - interval '4 hours')

-- name: graphile_count
select count(*) from {_private_jobs}

-- name: graphile_jobs
select
    j.id, t.identifier, q.queue_name, cast(j.payload as text), j.priority, j.attempts, j.max_attempts, j.last_error,
    j.key, j.revision, array(select jsonb_object_keys(j.flags)), j.locked_at is not null,
    date_part('epoch', j.run_at), date_part('epoch', j.created_at), date_part('epoch', j.updated_at)
from {_private_jobs} j
left join {_private_tasks} t on t.id = j.task_id
left join {_private_job_queues} q on q.id = j.job_queue_id
order by j.id

-- name: graphile_crontabs
select identifier, date_part('epoch', coalesce(last_execution, known_since)) from {_private_known_crontabs}

-- name: graphile_objects
select c.relname from pg_class c join pg_namespace n on n.oid = c.relnamespace
where n.nspname = '{schema}' and c.relkind in ('r', 'p', 'v')

-- name: graphile_dependents
-- Views and functions elsewhere that are bound to the installation itself, and not to its name.
select distinct dependent.identity
from pg_depend d
left join pg_rewrite rule on d.classid = cast('pg_rewrite' as regclass) and rule.oid = d.objid
cross join lateral pg_identify_object(d.refclassid, d.refobjid, 0) used
cross join lateral pg_identify_object(
    case when rule.oid is null then d.classid else cast(cast('pg_class' as regclass) as oid) end,
    coalesce(rule.ev_class, d.objid), 0
) dependent
where d.deptype = 'n' and d.classid in (cast('pg_rewrite' as regclass), cast('pg_proc' as regclass))
    and used.schema = '{schema}' and dependent.schema <> '{schema}'
order by 1
