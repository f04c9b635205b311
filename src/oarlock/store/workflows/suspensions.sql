-- name: send_signal
insert into {signal} (job_id, at, name, value) values (:id, {now}, :name, :value)

-- name: suspended_among
select id, blocked_on from {job} where id in bigint[:ids] and blocked_on is not null and suspended

-- name: with_signals
select given.id from rows(:waits as id bigint, name text) given
where (select 1 from {signal} where job_id = given.id and name = given.name limit 1) is not null

-- name: last_awaited_still_live
-- The newest awaited job is the likeliest to be unfinished, so this seldom reads more than one row.
select given.id, (
    select awaited_id from {awaited}
    where job_id = given.id and (select 1 from {job} where id = awaited_id) is not null
    order by awaited_id desc limit 1
) from rows(:ids as id bigint) given

-- name: stop_awaiting_after
delete from {awaited} where job_id = :id and awaited_id > :last

-- name: wake_jobs
update {job} set blocked_on = null, state = 'ready', run_at = {now} where id in bigint[:ids]
