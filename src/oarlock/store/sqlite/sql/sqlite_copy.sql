-- name: own_identity
select name from {imported} where origin = 'sqlite'

-- name: last_autoincrement
select seq from sqlite_sequence where name = :name

-- name: live_leases
select count(*) from {lease} held
where renewed_at + period >= {now}
    and (kind = 'worker' or exists (select 1 from {job} where state = 'running' and lease = held.id))

-- name: late_jobs
-- A workflow's first steps are left out, as it starts afresh. So is a dead letter's copy, which names
-- its failed job by an id that is another job's in the target.
select
    id, created_at, args, task, queue, tenant, -rank, run_at, expires_at, timeout, retention, retry, dead_letter,
    key, flow, meta
from {job} where id > :last_job and parent_id is null and not cancelling and not {@is_dead_letter_copy} order by id
