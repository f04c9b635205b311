-- name: checkpoints
select name, kind, value from {checkpoint} where job_id = :id

-- name: checkpoint
select kind, value from {checkpoint} where job_id = :id and name = :name

-- name: save_checkpoint
-- Gives true, unless the attempt has lost its job.
insert into {checkpoint} (job_id, name, kind, value)
select id, :name, :kind, :value from {job}
where id = :id and claim = :claim and lease is not null and not cancelling
on conflict (job_id, name) do update set kind = excluded.kind, value = excluded.value
returning true

-- name: send_signal
insert into {signal} (job_id, at, name, value) values (:id, {now}, :name, :value)

-- name: first_signal
select id, at, value from {signal} where job_id = :id and name = :name order by id limit 1

-- name: consume_signal
delete from {signal} where job_id = :id and name = :name and id = :signal_id

-- name: suspended_among
select id, blocked_on from {job} where id in bigint[:ids] and blocked_on is not null and suspended

-- name: with_signals
select given.id from rows(:waits as id bigint, name text) given
where (select 1 from {signal} where job_id = given.id and name = given.name limit 1) is not null

-- name: live_with_parents
select id, parent_id from {job} where id in bigint[:ids]

-- name: await_jobs
insert into {awaited} (job_id, awaited_id) select :id, awaited_id from rows(:ids as awaited_id bigint) given
where true
on conflict do nothing

-- name: last_awaited_still_live
-- The last is the likeliest to be live, so this seldom reads more than one row.
select given.id, (
    select awaited_id from {awaited}
    where job_id = given.id and (select 1 from {job} where id = awaited_id) is not null
    order by awaited_id desc limit 1
) from rows(:ids as id bigint) given

-- name: stop_awaiting_after
delete from {awaited} where job_id = :id and awaited_id > :last

-- name: wake_jobs
update {job} set blocked_on = null, state = 'ready', run_at = {now} where id in bigint[:ids] returning lane

-- name: forgive_crashes
update {job} set lone_crashes = 0 where id = :id and lone_crashes > 0
