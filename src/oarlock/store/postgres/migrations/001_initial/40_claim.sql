-- The worker's hot path. The plans are pinned on the functions, which survives transaction pooling.

-- What there is to do. With `with_streams`, it finds the head of every stream of ready jobs: one
-- index descent each, however long the stream. A task's eighth priority stands for all below it.
create function {survey}(
    since double precision, with_streams boolean,
    out moment double precision, out next_due double precision, out next_hint double precision,
    out has_lanes boolean, out streams text
) language plpgsql stable {pinned_plans} set extra_float_digits = 1 as $$
begin
    moment := {now};
    streams := '[]';
    select
        (select run_at from {job} where state = 'scheduled' and run_at >= since order by run_at limit 1),
        (select at from {hint} where at >= since order by at limit 1),
        (select true from {lane} where gate is null order by queue limit 1) is not null
    into next_due, next_hint, has_lanes;
    if with_streams then
        with recursive head as (
            (
                select queue, task, rank, run_at, id, 1 as depth from {job}
                where state = 'ready' and lane is null order by queue, task, rank, run_at, id limit 1
            )
            union all
            select
                following.*,
                case when (following.queue, following.task) = (head.queue, head.task) then depth + 1 else 1 end
            from head, lateral (
                select queue, task, rank, run_at, id from {job}
                where state = 'ready' and lane is null and (queue, task, rank)
                    > (head.queue, head.task, case when head.depth < 8 then head.rank else 2147483648 end)
                order by queue, task, rank, run_at, id limit 1
            ) following
        )
        select coalesce(json_agg(h), '[]') into streams
        from (select queue, task, rank, run_at, id, depth = 8 as open_ended from head) h;
    end if;
end $$;

-- Claims the first `wanted` jobs of the streams, each read from its given position.
create function {claim}(
    lease_id bigint, streams_json text, wanted integer, inline_bytes integer,
    out moment double precision, out headers text, out arguments text, out tenants_paused boolean
) language plpgsql {pinned_plans} set extra_float_digits = 1 as $$
declare
    several integer := json_array_length(streams_json::json);
    deepest integer := least(wanted, greatest(64, 2 * wanted / several));
begin
    moment := {now};
    with stream as materialized (
        select s.*, case when s.open_ended then 2147483648 else s.rank end as last_rank
        from rows from (json_to_recordset(streams_json::json) as (
            queue text, task text, rank bigint, run_at double precision, id bigint, open_ended boolean
        )) with ordinality s (queue, task, rank, run_at, id, open_ended, n)
        where not exists (select from {pause} where queue = s.queue and tenant = '' offset 0)
    ), picked as materialized (
        -- The streams are merged without locks, so that only the jobs that are taken get locked.
        select s.n from stream s, lateral (
            select rank, run_at, id from {job}
            where state = 'ready' and lane is null and queue = s.queue and task = s.task
                and (rank, run_at, id) >= (s.rank, s.run_at, s.id) and rank <= s.last_rank
            order by rank, run_at, id limit deepest
        ) j
        where several > 1
        order by j.rank, j.run_at, j.id limit wanted
    ), taken as materialized (
        select j.tid, s.n from stream s, lateral (
            select ctid as tid from {job}
            where state = 'ready' and lane is null and queue = s.queue and task = s.task
                and (rank, run_at, id) >= (s.rank, s.run_at, s.id) and rank <= s.last_rank
            order by rank, run_at, id
            limit case when several = 1 then wanted else (select count(*) from picked where n = s.n) end
            for update skip locked
        ) j
    ), claimed as (
        update {job} j
        set state = 'running', lease = lease_id, claim = claim + 1, attempts = attempts + 1, started_at = moment
        from taken where j.ctid = taken.tid
        returning
            '[' || id::text || ',' || claim::text || ',' || attempts::text || ',' || rank::text || ','
                || run_at::text || ',' || (taken.n - 1)::text
                || case
                    when tenant = '' and crashes = 0
                        and num_nonnulls(timeout, expires_at, key, parent_id, meta, nullif(retention = 0, false)) = 0
                    then ']'
                    else ',' || substr(json_build_array(
                        tenant, timeout, expires_at, crashes,
                        num_nonnulls(key, parent_id, nullif(retention = 0, false)) > 0, parent_id, meta
                    )::text, 2)
                end as header,
            case when octet_length(args) <= inline_bytes then args else '' end as args
    )
    select '[' || string_agg(header, ',') || ']', string_agg(args, chr(30)) into headers, arguments from claimed;

    tenants_paused := false;
    if headers is not null then
        -- Keeps the reaper out until this claim commits. Taken last, so that an empty claim writes nothing.
        perform from {lease} where id = lease_id for key share;
        if not found then
            raise exception 'lease % has lapsed', lease_id using errcode = 'object_not_in_prerequisite_state';
        end if;
        tenants_paused := exists (select from {pause} where tenant <> '');
    end if;
end $$;

-- Moves jobs to the history. `texts` holds results if they completed, and else their last errors.
create function {archive}(
    ids text, claims text, texts text, final_state text, why text, plain_only boolean, wake boolean
) returns text language plpgsql {pinned_plans} as $$
declare
    moment double precision := {now};
    moved text;
begin
    with target as materialized (
        select j.tid, o.claim, o.body
        from (
            select
                unnest(ids::bigint[]) as id, unnest(claims::integer[]) as claim,
                unnest(string_to_array(texts, chr(30))) as body
        ) o, lateral (select ctid as tid from {job} where id = o.id offset 0) j
    ), gone as (
        -- Joined by ctid, which leaves the planner no way to read the whole table.
        delete from {job} j using target
        where j.ctid = target.tid and j.claim = target.claim and not (plain_only and (
            j.lease is null or j.cancelling or num_nonnulls(j.key, j.flow, j.parent_id, nullif(j.retention = 0, false)) > 0
        ))
        returning j.*, target.body
    ), kept as (
        insert into {history} (
            id, rank, run_at, created_at, finished_at, claim, attempts, crashes, started_at, delete_at, state,
            queue, task, tenant, args, result, reason, timeout, retention, retry, dead_letter, key, lane, flow,
            parent_id, meta, last_error
        )
        select
            id, rank, run_at, created_at, moment, claim, attempts, crashes, started_at,
            case when final_state <> 'failed' and parent_id is null then moment + coalesce(retention, 604800) end,
            final_state, queue, task, tenant, args, case when final_state = 'completed' then body end, why,
            timeout, retention, retry, dead_letter, key, lane, flow, parent_id, meta,
            case when final_state = 'completed' then last_error else coalesce(nullif(body, ''), last_error) end
        from gone
        returning id
    )
    select coalesce(array_to_json(array_agg(id)), '[]') into moved from kept;
    if wake then
        wake := {ring}('ended');
    end if;
    return moved;
end $$;
