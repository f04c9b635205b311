-- name: imported_versions
select name, version, job_id from {imported} where origin = :origin and name in text[:names]

-- name: record_imported_versions
-- Returns the new names, and the changed ones with the id of their earlier job. A concurrent import waits on
-- these rows, and then finds nothing new.
insert into {imported} as earlier (origin, name, version)
select :origin, name, version from rows(:jobs as name text, version text) given where true
on conflict (origin, name) do update set version = excluded.version
where earlier.version <> excluded.version and earlier.job_id is not null
returning name, job_id

-- name: link_imported_jobs
insert into {imported} (origin, name, version, job_id)
select :origin, name, '', job_id from rows(:links as name text, job_id bigint) given where true
on conflict (origin, name) do update set job_id = excluded.job_id

-- name: restore_job
update {job} set
    created_at = :created_at, run_at = :run_at, expires_at = :expires_at, started_at = :started_at,
    attempts = :attempts, claim = :attempts, last_error = :error, meta = coalesce(:meta, meta),
    state = case when state = 'blocked' then state when :run_at > {now} then 'scheduled' else 'ready' end
where id = :id

-- name: restore_error
insert into {job_error} (job_id, claim, attempt, at, type, message, traceback)
values (:id, :attempts, :attempts, :at, 'Imported', :error, :traceback)

-- name: restore_ending
update {history} set finished_at = :at, last_error = :error, key = :key where id = :id

-- name: first_jobs_of_steps
select name, first_job from {workflow_step} where workflow_id = :id and jobs > 0
