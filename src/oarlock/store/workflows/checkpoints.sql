-- name: checkpoints
select name, kind, value from {checkpoint} where job_id = :id

-- name: checkpoint
select kind, value from {checkpoint} where job_id = :id and name = :name

-- name: save_checkpoint
-- Returns no row if the claim is stale or the job is being cancelled.
insert into {checkpoint} (job_id, name, kind, value)
select id, :name, :kind, :value from {job}
where id = :id and claim = :claim and lease is not null and not cancelling
on conflict (job_id, name) do update set kind = excluded.kind, value = excluded.value
returning true

-- name: first_signal
select id, at, value from {signal} where job_id = :id and name = :name order by id limit 1

-- name: consume_signal
delete from {signal} where job_id = :id and name = :name and id = :signal_id

-- name: live_with_parents
select id, parent_id from {job} where id in bigint[:ids]

-- name: await_jobs
insert into {awaited} (job_id, awaited_id) select :id, awaited_id from rows(:ids as awaited_id bigint) given
where true
on conflict do nothing

-- name: forgive_crashes
update {job} set lone_crashes = 0 where id = :id and lone_crashes > 0
