-- name: limit_is_idle
running = 0 and waiting_rank is null and override is null and paused_until <= {now}

-- name: any_idle_limit
select 1 from {limiter} where {@limit_is_idle} and idle_at <= {now} - :linger limit 1

-- name: any_limit_in_use
select 1 from {limiter} where running <> 0 limit 1

-- name: stalled_limits
-- A line is rightly held while its head is delayed, has failed, or waits for something else.
select id from (
    select id from {limiter} idle
    where waiting_rank is not null and running = 0 and paused_until <= {now} - :grace and idle_at <= {now} - :grace
        and (not exists (select 1 from {line} where limit_id = idle.id) or idle.id = (
            select {@gate_of_sample} from {job} sample
            where id = (select min(job_id) from {line} where limit_id = idle.id) and state = 'ready'
        ))
    limit :count
) unused
where id not in (select subject from {hint} where at <= {now} and kind = 'limit')

-- name: limit_counts
-- One statement, so that the counters, the running jobs and the releases on their way are of one moment.
select 'counter', id, '', running from {limiter} where running <> 0
union all
select 'jobs', flow, tenant, count(*) from {job} where state = 'running' and flow like '{"limits":%' group by flow, tenant
union all
select 'release', subject, '', 0 from {hint} where kind = 'release'

-- name: change_limit
update {limiter} set override = :override, paused_until = :paused_until where id = :id returning 1

-- name: add_limit
insert into {limiter} (id, override, paused_until) values (:id, :override, :paused_until)

-- name: paused_limits
select id, paused_until from {limiter} where id in text[:ids] and paused_until > {now}

-- name: flows_like
select flow, tenant from (select flow, tenant from {job} order by id desc limit :count) live
where flow like :pattern escape '!'
union
select flow, tenant from (select flow, tenant from {history} order by id desc limit :count) ended
where flow like :pattern escape '!'

-- name: limit_columns
id, bound, override, running, case when paused_until > {now} then paused_until end,
(select min(job_id) from {line} where limit_id = named.id)

-- name: limit_is_shown
-- An idle limit keeps its row for a while, but is no longer in use.
not ({@limit_is_idle} and idle_at <= {now})

-- name: describe_limits
select {@limit_columns}, (
    select count(*) from {job}
    where state = 'ready' and lane {among}(select id from {lane} where gate = named.id){once}
)
from (select *, {@separator_in_id} as cut from {limiter} where {@limit_is_shown}) named
where substr(id, cut + 1, length(cast(:prefix as text))) = :prefix
    and (:any_tenant or rtrim(substr(id, 1, cut), :separator) = :tenant)
order by substr(id, 1, cut), id limit :count
