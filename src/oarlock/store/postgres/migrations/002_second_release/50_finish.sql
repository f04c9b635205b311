-- Finishing: moving jobs to the history, and freeing their keys and limits in the same statement.

-- `holds` is the job's key, or its flow.
create type {ended_job} as (id bigint, tenant text, holds text);

-- Deletes the rows of keys that these jobs were the last to take. Any other key may have a successor, and gets a
-- hint that starts it: says whether there were any.
create function {free_keys}(jobs {ended_job}[]) returns boolean language plpgsql as $$
begin
    with judged as materialized (
        select ended.*, (
            select ctid from {job_key}
            where key = holds and kind = 'key' and tenant = ended.tenant and job_id + 0 = ended.id for update skip locked
        ) as unused
        from unnest(jobs) ended
    ), freed as (
        delete from {job_key} where ctid = any(array(select unused from judged))
    )
    insert into {hint} (at, kind, subject) select {now}, 'key', tenant || chr(31) || holds from judged where unused is null;
    return found;
end $$;

-- Takes completed jobs out of their lines and their limits' counts. Says whether that opened a lane.
create function {free_limits}(jobs {ended_job}[]) returns boolean language plpgsql as $$
declare
    ids text[];
    freed bigint[];
begin
    with uses as materialized (
        select own.id, own.bound ? 'ordered' as ordered, own.cost, alike.job_ids
        from (select holds collate "C", tenant collate "C", array_agg(id) as job_ids from unnest(jobs) group by 1, 2) alike,
            {limits_of}(holds, tenant) own
    ), departed as (
        delete from {line} where ctid = any(array(
            select (select ctid from {line} where limit_id = uses.id and job_id = ended) from uses, unnest(job_ids) ended
            where ordered
        ))
    )
    select array_agg(id), array_agg(total) into ids, freed
    from (select id collate "C", sum(cardinality(job_ids) * cost) as total from uses group by 1 order by 1) by_limit;
    return {release_limits}(ids, freed);
end $$;

-- Moves jobs to the history. The two objects give, by id, each claim number other than 1, and each result other
-- than null or, if the jobs did not complete, each last error.
--
-- With `completing` it takes only jobs that are running as usual, and also does all that follows from their end.
-- Without, the caller has them locked and may keep its transaction open, so it leaves hints for those things.
drop function {archive};
create function {archive}(
    ids bigint[], claims jsonb, bodies jsonb, final_state text, why text, completing boolean, wake boolean
) returns text language plpgsql {pinned_plans} as $$
declare
    moment double precision := {now};
    completed boolean := final_state = 'completed';
    all_first boolean := claims = '{}';
    usual_wait text := current_setting('lock_timeout');
    moved text;
    keyed {ended_job}[];
    limited {ended_job}[];
    parents bigint[];
    has_work boolean := false;
begin
    bodies := nullif(bodies, '{}');
    if completing then
        -- These jobs are not locked first, which would cost each a write. So one that is locked fails the batch.
        perform set_config('lock_timeout', '50ms', true);
    end if;
    with gone as (
        delete from {job}
        where id = any(ids)
            and claim = case when all_first then 1 else coalesce((claims ->> id::text)::integer, 1) end
            and case when completing then lease is not null and not cancelling and retention is distinct from 0 else true end
        returning
            id, rank, run_at, created_at, claim, attempts, crashes, started_at, queue, task, tenant, args,
            timeout, retention, retry, dead_letter, key, lane, flow, parent_id, meta, last_error
    ), kept as (
        insert into {history} (
            id, rank, run_at, created_at, claim, attempts, crashes, started_at, queue, task, tenant, args,
            timeout, retention, retry, dead_letter, key, lane, flow, parent_id, meta,
            last_error, result, finished_at, delete_at, state, reason
        )
        select
            id, rank, run_at, created_at, claim, attempts, crashes, started_at, queue, task, tenant, args,
            timeout, retention, retry, dead_letter, key, lane, flow, parent_id, meta,
            case when completed then last_error else coalesce(bodies ->> id::text, last_error) end,
            case when not completed then null when bodies is null then 'null' else coalesce(bodies ->> id::text, 'null') end,
            moment,
            case when final_state <> 'failed' and parent_id is null then moment + coalesce(retention, 604800) end,
            final_state, why
        from gone
        returning id, tenant, key, flow, parent_id
    )
    select
        coalesce(array_agg(id), '{}'),
        array_agg(row(id, tenant, key)::{ended_job}) filter (where key is not null and completing),
        array_agg(row(id, tenant, split_part(flow, ',"labels":[', 1) || case when flow like '%,"labels":[%' then '}' else '' end)::{ended_job})
            filter (where flow like '{"limits":%' and completing),
        array_agg(parent_id) filter (where parent_id is not null and completing)
    into moved, keyed, limited, parents from kept;
    perform set_config('lock_timeout', usual_wait, true);

    if parents is not null then
        insert into {hint} (at, kind, subject) select distinct moment, 'child_ended', parent::text from unnest(parents) parent;
        has_work := true;
    end if;
    if keyed is not null then
        has_work := {free_keys}(keyed) or has_work;
    end if;
    if limited is not null then
        has_work := {free_limits}(limited) or has_work;
    end if;
    if wake and has_work then
        perform {ring}('work');
    end if;
    if wake then
        perform {ring}('ended');
    end if;
    return moved;
end $$;
