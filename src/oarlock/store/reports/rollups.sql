-- name: any_tally
select id from {tally} order by id limit 1

-- name: take_tallies
delete from {tally} where id {among}(select id from {tally} order by id limit :count {lock_or_skip}){once}
returning at, counts

-- name: add_to_rollups
insert into {rollup} as kept (
    span, tenant, at, queue, completed, failed, cancelled, retried, timed,
    delay_sum, delay_max, duration_sum, duration_max
)
select * from rows(:slots as span integer, tenant text, at bigint, queue text, completed bigint, failed bigint,
    cancelled bigint, retried bigint, timed bigint, delay_sum double precision, delay_max double precision,
    duration_sum double precision, duration_max double precision) given
where true
on conflict (span, tenant, at, queue) do update set
    completed = kept.completed + excluded.completed,
    failed = kept.failed + excluded.failed,
    cancelled = kept.cancelled + excluded.cancelled,
    retried = kept.retried + excluded.retried,
    timed = kept.timed + excluded.timed,
    delay_sum = kept.delay_sum + excluded.delay_sum,
    delay_max = case when excluded.delay_max > kept.delay_max then excluded.delay_max else kept.delay_max end,
    duration_sum = kept.duration_sum + excluded.duration_sum,
    duration_max = case
        when excluded.duration_max > kept.duration_max then excluded.duration_max else kept.duration_max
    end

-- name: rollup_series
select
    at, sum(completed), sum(failed), sum(cancelled), sum(retried), sum(timed),
    sum(delay_sum), max(delay_max), sum(duration_sum), max(duration_max)
from {rollup}
where span = :span and tenant = :tenant and at >= :since
    and (queue = :queue or (:queue = '' and queue <> 'oarlock.workflows'))
group by at

-- name: rollups_by_queue
select
    queue, sum(completed), sum(failed), sum(cancelled), sum(retried), sum(timed),
    sum(delay_sum), max(delay_max), sum(duration_sum), max(duration_max)
from {rollup} where span = :span and tenant = :tenant and at >= :since
group by queue

-- name: any_old_rollup
select at from {rollup} where span = :span and at < :before order by at limit 1

-- name: prune_rollups
delete from {rollup} where span = :span and (tenant, at, queue) in (
    select tenant, at, queue from {rollup} where span = :span and at < :before order by at limit :count {lock_or_skip}
)

-- name: totalled_queues
select queue, max(changed_at) from {total} group by queue

-- name: add_to_totals
insert into {total} as kept (queue, measure, value, changed_at)
select queue, measure, value, {now} from rows(:totals as queue text, measure text, value double precision) given
where true
on conflict (queue, measure) do update set value = kept.value + excluded.value, changed_at = excluded.changed_at

-- name: prune_totals
delete from {total} where queue in text[:queues]

-- name: totals
select queue, measure, value from {total}

-- name: reported_attempts
select id, task, queue, tenant, attempts, run_at, coalesce(started_at, run_at), {now}, parent_id, meta from {job}
where id in bigint[:ids]
