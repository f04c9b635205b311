-- Rows are read as JSON, so that a column that one version lacks is merely absent.

-- name: boss_instances
select host, pid from {instance}
where stopped_on is null and heartbeat_on + 3 * make_interval(secs => heartbeat_seconds) > now()
order by host, pid

-- name: boss_activity
select
    (select count(*) from pg_stat_activity where datname = current_database() and application_name like 'pgboss%'),
    (select count(*) from {job} where state = 'active' and name <> '__pgboss__send-it')

-- name: boss_queues
select cast(to_jsonb(q) as text) from {queue} q where not starts_with(name, '__pgboss__') order by name

-- name: boss_schedules
select
    cast(to_jsonb(s) - 'data' as text), cast(data as text),
    date_part('epoch', greatest(created_on, (select max(cron_on) from {version})))
from {schedule} s order by name, key

-- name: boss_subscriptions
select event, name from {subscription} order by event, name

-- name: boss_columns
cast(to_jsonb(j) - 'data' - 'output' as text), cast(j.data as text), cast(j.output as text)

-- name: boss_unfinished
j.state not in ('completed', 'cancelled') and not starts_with(j.name, '__pgboss__')

-- name: boss_count
select count(*) from {job} j where {@boss_unfinished}

-- name: boss_jobs
-- The order becomes that of the ids, so whatever holds up a strict FIFO key comes before the rest of it.
select {@boss_columns} from {job} j where {@boss_unfinished}
order by coalesce(j.policy <> 'key_strict_fifo' or j.state = 'created', true), j.created_on, j.id

-- name: boss_flow
-- The jobs that are tied to one by dependencies still to be met, each with all of its parents.
with recursive member (name, id) as (
    select cast(:name as text), cast(:id as uuid)
    union
    select other.name, other.id
    from member, lateral (
        select parent_name, parent_id, child_name, child_id from {job_dependency}
        where child_name = member.name and child_id = member.id
        union all
        select child_name, child_id, child_name, child_id from {job_dependency}
        where parent_name = member.name and parent_id = member.id
    ) other (name, id, child_name, child_id)
    where (select state <> 'completed' from {job} where name = other.name and id = other.id)
        and (select blocked from {job} where name = other.child_name and id = other.child_id)
)
select {@boss_columns}, (
    select cast(coalesce(json_agg(json_build_array(
        d.parent_name, d.parent_id, parent.state, coalesce(parent.blocking, false)
    )), '[]') as text)
    from {job_dependency} d left join {job} parent on parent.name = d.parent_name and parent.id = d.parent_id
    where d.child_name = j.name and d.child_id = j.id and j.blocked
)
from member join {job} j using (name, id)
order by j.created_on, j.id
