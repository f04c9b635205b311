-- name: schedule_columns
tenant, name, rule, tz, policy, spec, args, id, created_at, due_at, wake_at, missed_until, last_due_at,
last_filed_at, last_job_id, skipped, declared_at, paused, fingerprint, replaced, error

-- name: insert_schedule
insert into {schedule} (
    tenant, name, rule, tz, policy, spec, args, created_at, due_at, wake_at, missed_until, skipped,
    declared_at, paused, fingerprint, replaced
) values (
    :tenant, :name, :rule, :tz, :policy, :spec, :args, :created_at, :due_at, :wake_at, 0, 0,
    :declared_at, :paused, :fingerprint, ''
)
on conflict (name, tenant) do nothing
returning id

-- name: redefine_schedule
update {schedule} set
    rule = :rule, tz = :tz, policy = :policy, spec = :spec, args = :args, due_at = :due_at, wake_at = :wake_at,
    missed_until = :missed_until, declared_at = :declared_at, paused = :paused, fingerprint = :fingerprint,
    replaced = :replaced, error = :error
where id = :id

-- name: advance_schedule
update {schedule} set
    due_at = :due_at, wake_at = :wake_at, missed_until = :missed_until, last_due_at = :last_due_at,
    last_filed_at = :last_filed_at, last_job_id = :last_job_id, skipped = :skipped, error = :error
where id = :id

-- name: delete_schedule
delete from {schedule} where id = :id

-- name: schedules_by_id
select {@schedule_columns} from {schedule} where id in bigint[:ids]

-- name: first_wake
select {now}, (select wake_at from {schedule} where wake_at >= :since order by wake_at limit 1)

-- name: lock_due_schedules
select id, length(args) from {schedule} where wake_at between :since and :until
order by wake_at limit :count {lock_or_skip}

-- name: lock_due_schedule
select id, length(args) from {schedule} where id = :id and wake_at <= :until {lock_or_skip}

-- name: flag_schedule
update {schedule} set error = :error, wake_at = {now} + :delay where id = :id and wake_at is not null

-- name: unfinished_among
select id from {job} where id in bigint[:ids]

-- name: declarations_by_name
select tenant, name, id, fingerprint, replaced, declared_at from {schedule} where name in text[:names]

-- name: lock_free_schedules
{@schedules_by_id} {lock_or_skip}

-- name: lock_schedules
{@schedules_by_id} order by id {lock}
