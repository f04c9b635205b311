-- name: checkpoints
-- With the endings of the job's children, so that a replay reads the database once.
select name, kind, value, position, undo, cast(null as text), cast(null as text), cast(null as text)
from {checkpoint} where job_id = :id
union all
select cast(id as text), cast(null as text), result, 0, state, reason, last_error, meta from {history} where parent_id = :parent

-- name: checkpoint
select kind, value, position, undo from {checkpoint} where job_id = :id and name = :name

-- name: save_checkpoint
-- Returns no row if the claim is stale, or if the job is being cancelled and there is no undo to keep.
insert into {checkpoint} (job_id, name, kind, value, position, saved_at, undo)
select id, :name, :kind, :value, :position, {now}, :undo from {job}
where id = :id and claim = :claim and lease is not null and (not cancelling or :undo is not null)
on conflict (job_id, name) do update set
    kind = excluded.kind, value = excluded.value, position = excluded.position, saved_at = excluded.saved_at,
    undo = excluded.undo
returning true

-- name: mark_underway
-- So that a job with steps to undo is neither replaced nor superseded, which would discard them.
update {job} set suspended = true where id = :id and not suspended

-- name: checkpoints_listed
select name, kind, case when length(value) <= :longest then value end, saved_at, undo
from {checkpoint} where job_id = :id order by coalesce(position, 0), name limit :count

-- name: rewind_checkpoints
delete from {checkpoint} where job_id = :id and (position >= :position or name in text[:names])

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
