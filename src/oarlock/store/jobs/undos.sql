-- name: jobs_to_undo
select id, task, queue, tenant, rank, timeout, flow, meta, parent_id, args from {history}
where id {among}(select job_id from {checkpoint} where job_id in bigint[:ids] and undo = 'pending'){once}

-- name: copy_checkpoints
insert into {checkpoint} (job_id, name, kind, value, position, saved_at, undo)
select :to, name, kind, value, position, saved_at, undo from {checkpoint} where job_id = :id

-- name: mark_undone
update {checkpoint} set undo = 'done' where job_id = :id and name = :name and undo = 'pending'

-- name: first_undone
select job_id, min(position) from {checkpoint} where job_id in bigint[:ids] and undo = 'done' group by job_id

-- name: not_completed
select id from {job} where id in bigint[:ids]
union all
select id from {history} where id in bigint[:ids] and state || '' <> 'completed'
