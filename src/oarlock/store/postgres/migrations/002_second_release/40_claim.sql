-- Finding work, and claiming jobs that are in no lane. The plans are pinned on the functions, which survives
-- transaction pooling.

-- When a job or a hint is next due and, given a `scope`, the head of every stream of plain jobs and of open markers:
-- one index descent each, however long the stream. A task's eighth priority stands for all below it.
create function {find_work}(
    since double precision, scope json, out moment double precision, out next_due double precision,
    out next_hint double precision, out limit_hints_due boolean, out other_hints_due boolean,
    out streams text, out lane_streams text
) language plpgsql stable {pinned_plans} set extra_float_digits = 1 as $$
declare
    filter {label_filter};
    queues text[];
    tasks text[];
begin
    moment := {now};
    select
        (select run_at from {job} where state = 'scheduled' and run_at >= since order by run_at limit 1),
        (select at from {hint} where at >= since order by at limit 1)
    into next_due, next_hint;
    limit_hints_due := false;
    other_hints_due := false;
    if next_hint <= moment then
        -- Behind a hundred of one sort there may be some of the other.
        select bool_or(is_limit) or count(*) = 100, bool_or(not is_limit) or count(*) = 100
        into limit_hints_due, other_hints_due from (
            select kind in ('limit', 'release') as is_limit from {hint} where at between next_hint and moment
            order by at limit 100
        ) due;
    end if;
    if scope is null then
        return;
    end if;
    with recursive head as (
        (
            select queue, task, rank, run_at, id, 1 as depth from {job}
            where state = 'ready' and lane is null order by queue, task, rank, run_at, id limit 1
        )
        union all
        select following.*, case when (following.queue, following.task) = (head.queue, head.task) then depth + 1 else 1 end
        from head, lateral (
            select queue, task, rank, run_at, id from {job}
            where state = 'ready' and lane is null and (queue, task, rank)
                > (head.queue, head.task, case when head.depth < 8 then head.rank else 2147483648 end)
            order by queue, task, rank, run_at, id limit 1
        ) following
    )
    select json_agg(json_build_array(queue, task, rank, run_at, id, case when depth < 8 then rank else 2147483648 end))
    into streams from head h where not exists (select from {pause} where queue = h.queue and tenant = '' offset 0);

    if (select true from {lane} where gate is null order by queue, task limit 1) is null then
        return;
    end if;
    select s.* into queues, tasks from json_to_record(scope) s (queues text[], tasks text[]);
    filter := json_populate_record(filter, scope -> 'labels');
    with recursive kind as (
        (select queue, task from {lane} where gate is null order by queue, task limit 1)
        union all
        select following.* from kind, lateral (
            select queue, task from {lane} where gate is null and (queue, task) > (kind.queue, kind.task)
            order by queue, task limit 1
        ) following
    ), head as (
        select queue, task, -2147483649 as rank, 0::float8 as opened_at, 0 as depth,
            array(select tenant from {pause} where queue in (kind.queue, '')) as paused
        from kind where (queues is null or queue = any(queues)) and (tasks is null or task = any(tasks))
        union all
        select queue, task, following.*, depth + 1, paused from head, lateral (
            select rank, opened_at from {lane}
            where gate is null and queue = head.queue and task = head.task and rank > head.rank
                and tenant <> all(paused) and {may_serve}(id, flow, filter)
            order by rank, opened_at limit 1
        ) following
        where depth < 8 and '' <> all(paused)
    )
    select json_agg(json_build_array(queue, task, rank, opened_at, 0, case when depth < 8 then rank else 2147483648 end))
    into lane_streams from head where depth > 0;
end $$;

-- A claim's fields as the inside of a JSON array, without those that most jobs leave empty.
create function {claim_header}(j {job}, source bigint) returns text language sql stable as $$
    select concat_ws(
        ',', j.id, j.claim, j.attempts, j.rank, j.run_at, source,
        case when j.tenant <> '' or j.crashes > 0 or j.retention = 0
            or num_nonnulls(j.timeout, j.expires_at, j.parent_id, j.meta) > 0
        then substr(left(json_build_array(
            j.tenant, j.timeout, j.expires_at, j.crashes, coalesce(j.retention = 0, false), j.parent_id, j.meta
        )::text, -1), 2) end
    )
$$;

-- Marks locked jobs as running. Their headers and arguments travel as two long strings, in the order given.
-- With no `sources`, each job's is 0 and they come in any order, which spares a join that costs a tenth of a claim.
create function {start_jobs}(
    lease_id bigint, jobs tid[], sources integer[], inline_bytes integer, out headers text, out arguments text
) language plpgsql as $$
declare
    moment double precision := {now};
begin
    if sources is null then
        with claimed as (
            update {job} j
            set state = 'running', lease = lease_id, claim = claim + 1, attempts = attempts + 1, started_at = moment
            where ctid = any(jobs)
            returning {claim_header}(j, 0) as header, case when octet_length(args) <= inline_bytes then args else '' end as args
        )
        select '[[' || string_agg(header, '],[') || ']]', string_agg(args, chr(30)) into headers, arguments from claimed;
    else
        with claimed as (
            update {job} j
            set state = 'running', lease = lease_id, claim = claim + 1, attempts = attempts + 1, started_at = moment
            from (select unnest(jobs) as tid, unnest(sources) as source) given where j.ctid = given.tid
            returning {claim_header}(j, source) as header, case when octet_length(args) <= inline_bytes then args else '' end as args
        )
        select '[[' || string_agg(header, '],[') || ']]', string_agg(args, chr(30)) into headers, arguments from claimed;
    end if;
    perform {hold_lease}(lease_id);
end $$;

-- Claims the first `wanted` jobs of the streams. A job's `source` is the index of its stream.
create function {claim_plain}(
    lease_id bigint, streams_json text, wanted integer, inline_bytes integer, out moment double precision,
    out headers text, out arguments text, out has_more boolean, out tenants_paused boolean
) language plpgsql {pinned_plans} set extra_float_digits = 1 as $$
declare
    streams {stream}[] := {streams}(streams_json);
    quotas integer[];
    jobs tid[];
    sources integer[];
begin
    moment := {now};
    has_more := false;
    if cardinality(streams) > 1 then
        -- The streams are merged without locks, so that only the jobs that are taken get locked.
        with seen as materialized (
            select s.ordinality as n, s.depth, j.* from unnest(streams) with ordinality s, lateral (
                select *, row_number() over () as place from (
                    select rank, run_at, id from {job}
                    where state = 'ready' and lane is null and queue = s.queue and task = s.task
                        and (rank, run_at, id) >= (s.rank, s.run_at, s.id) and rank <= s.last_rank
                    order by rank, run_at, id limit s.depth
                ) first_few
            ) j
            where not exists (select from {pause} where queue = s.queue and tenant = '' offset 0)
        ), cut as materialized (
            -- A stream that was read to its depth has more jobs of this rank, and no worse one may pass them.
            select min(rank) as rank from seen where place = depth
        ), chosen as (
            select n from seen where rank <= (select coalesce(rank, 2147483648) from cut) order by rank, run_at, id limit wanted
        )
        select (select rank is not null from cut), array(
            select count(*) - 1 from (select n from chosen union all select generate_series(1, cardinality(streams))) padded
            group by n order by n
        ) into has_more, quotas;
    end if;
    loop
        select array_agg(tid), array_agg(source) into jobs, sources from (
            select j.ctid as tid, s.ordinality - 1 as source from unnest(streams) with ordinality s, lateral (
                select ctid from {job}
                where state = 'ready' and lane is null and queue = s.queue and task = s.task
                    and (rank, run_at, id) >= (s.rank, s.run_at, s.id) and rank <= s.last_rank
                order by rank, run_at, id limit coalesce(quotas[s.ordinality], wanted) for update skip locked
            ) j
            where coalesce(quotas[s.ordinality], wanted) > 0
                and not exists (select from {pause} where queue = s.queue and tenant = '' offset 0)
            limit wanted
        ) locked;
        -- The quotas counted jobs that other transactions have locked, and any stream may make up for those.
        exit when quotas is null or coalesce(cardinality(jobs), 0) = (select sum(quota) from unnest(quotas) quota);
        has_more := has_more or jobs is not null;
        exit when jobs is not null;
        quotas := null;
    end loop;
    has_more := has_more or coalesce(cardinality(jobs) = wanted, false);
    tenants_paused := false;
    if jobs is not null then
        select * into headers, arguments from {start_jobs}(lease_id, jobs, case when 0 < any(sources) then sources end, inline_bytes);
        tenants_paused := exists (select from {pause} where tenant <> '');
    end if;
end $$;
