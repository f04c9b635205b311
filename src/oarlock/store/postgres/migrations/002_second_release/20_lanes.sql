-- Lanes: which one a job is in, announcing its jobs, and choosing the lanes for a claim.
-- store/flow/lanes.py explains lanes and their markers, and has the twins of `lane_of` and `may_serve`.

create function {lane_of}(queue text, task text, tenant text, flow text) returns text language sql stable as $$
    select case
        when flow is null then null
        when strpos(flow, '"labels":[') = 0 or strpos(flow, '"oarlock.dead_letter"') > 0
        then left(encode(sha256(convert_to(concat_ws(chr(31), queue, task, tenant, flow), 'utf8')), 'hex'), 32)
        else '*' || left(encode(sha256(convert_to(
            concat_ws(chr(31), queue, task, tenant, split_part(flow, '"labels":[', 1)), 'utf8')), 'hex'), 32)
    end
$$;

-- Whatever makes a job in a lane ready must call this, or no claim finds the job.
create function {announce}(ids bigint[]) returns void language plpgsql {pinned_plans} as $$
declare
    moment double precision := {now};
begin
    with head as (
        select distinct on (lane) lane, rank, run_at, id, queue, task, tenant, flow from {job}
        where id = any(ids) and case when lane is not null then state = 'ready' end order by lane, rank, run_at, id
    ), workflows as (
        insert into {hint} (at, kind, subject) select moment, 'lane', lane from head where flow like '{"workflow":%'
    )
    insert into {lane} (id, rank, run_at, job_id, turn_at, opened_at, merged_at, queue, task, tenant, group_name, flow)
    select
        lane, rank, run_at, id, case when group_name = '' then run_at else moment end,
        -- A microsecond apart, so that a position can pass part of a large batch.
        moment + 1e-6 * (row_number() over (order by run_at, id) - 1), moment, queue, task, tenant, group_name, flow
    from (
        select *, case when strpos(flow, '"group":') > 0 then flow::json ->> 'group' else '' end as group_name
        from head where flow is null or flow not like '{"workflow":%' offset 0
    ) marked;
end $$;

-- A worker's labels. `mark` ends the id of a lane whose jobs it has turned down, or is empty if it takes any.
-- `keys` are the ids of its encryption keys.
create type {label_filter} as (required text[], excluded text[], mark text, keys text[]);

create function {has_labels}(flow text, filter {label_filter}) returns boolean language sql immutable as $$
    select case when strpos(flow, '"labels":[') > 0
        then flow::jsonb -> 'labels' ?& (filter).required and not flow::jsonb -> 'labels' ?| (filter).excluded
        else cardinality((filter).required) = 0
    end
$$;

create function {may_serve}(lane text, flow text, filter {label_filter}) returns boolean language sql immutable as $$
    select case when starts_with(lane, '*')
        then (filter).mark = '' or right(lane, length((filter).mark)) <> (filter).mark
        else {has_labels}(flow, filter)
    end and case when strpos(flow, '"encryption_key":') > 0
        then left(split_part(flow, '"encryption_key":"', 2), 8) = any((filter).keys) else true
    end
$$;

-- Part of an index of ready jobs or open markers: from a position to `last_rank`, and at most `depth` rows.
-- A marker's position has its `opened_at` for `run_at`.
create type {stream} as (
    queue text, task text, rank bigint, run_at double precision, id bigint, last_rank bigint, depth integer
);

create function {streams}(given text) returns {stream}[] language plpgsql immutable as $$
begin
    return array(
        select row(s ->> 0, s ->> 1, s -> 2, s -> 3, s -> 4, s -> 5, s -> 6)::{stream} from jsonb_array_elements(given::jsonb) s
    );
end $$;

-- Locks the markers of the lanes that one claim is to serve, all of one queue.
--   heads        the first open marker of each stream that has one, as [stream, rank, opened_at]
--   rank_limit   lowered to the best rank at which markers were left out: no job of a worse rank may be claimed
--   crowded      there were too many markers to look at all, so groups were taken in turn after `after_group`
--   last_group   the last of those groups, or null if they were all the groups
create function {lock_lanes}(
    streams {stream}[], filter {label_filter}, breadth integer, after_group text, inout rank_limit bigint,
    out markers tid[], out heads json, out crowded boolean, out last_group text
) language plpgsql as $$
declare
    queue_name text := streams[1].queue;
    paused text[] := array(select tenant from {pause} where queue in (queue_name, ''));
    -- Up to this many lanes are compared job by job, however few jobs are wanted.
    exact_breadth integer := greatest(breadth, 32);
    best_rank bigint;
    oldest double precision;
    cut bigint;
    tasks text[];
    groups text[];
begin
    with seen as materialized (
        select s.ordinality - 1 as stream, s.depth, marker.* from unnest(streams) with ordinality s, lateral (
            select *, row_number() over () as place from (
                select ctid as tid, rank, opened_at from {lane}
                where gate is null and queue = s.queue and task = s.task
                    and (rank, opened_at) >= (s.rank, s.run_at) and rank <= s.last_rank
                    and tenant <> all(paused) and {may_serve}(id, flow, filter)
                order by rank, opened_at limit s.depth
            ) first_few
        ) marker
        where '' <> all(paused)
    ), bound as materialized (
        select min(rank) as best, least(
            min(rank) filter (where place = depth), (select rank from seen order by rank offset exact_breadth limit 1)
        ) as left_out
        from seen
    )
    select
        best, left_out, (select min(opened_at) from seen where rank = best),
        (select coalesce(json_agg(json_build_array(stream, rank, opened_at)), '[]') from seen where place = 1),
        array(select tid from seen where rank < coalesce(left_out, rank + 1) and rank <= rank_limit)
    into best_rank, cut, oldest, heads, markers from bound;
    crowded := coalesce(cut = best_rank and cut <= rank_limit, false);
    rank_limit := least(rank_limit, cut);
    if not crowded then
        markers := array(select ctid from {lane} where ctid = any(markers) and gate is null for update skip locked);
        return;
    end if;

    -- One index descent for each group, however many lanes it has. The second pass wraps round to the first group.
    tasks := array(select distinct task from unnest(streams));
    with recursive open as not materialized (
        select group_name from {lane}
        where gate is null and queue = queue_name and rank = best_rank and opened_at >= oldest
            and task = any(tasks) and tenant <> all(paused) and {may_serve}(id, flow, filter)
    ), later (name) as (
        select (select group_name from open where group_name >= after_group order by group_name limit 1)
        union all
        select (select group_name from open where group_name > name order by group_name limit 1)
        from later where name is not null
    ), earlier (name) as (
        select (select group_name from open order by group_name limit 1)
        union all
        select (select group_name from open where group_name > name order by group_name limit 1)
        from earlier where name < after_group collate "C"
    )
    select array(
        select name from later where name is not null
        union all select name from earlier where name < after_group collate "C" limit breadth
    ) into groups;
    last_group := groups[breadth];
    markers := array(
        select marker.ctid from unnest(groups) name, lateral (
            select ctid from {lane}
            where gate is null and queue = queue_name and rank = best_rank and group_name = name and opened_at >= oldest
                and task || '' = any(tasks) and tenant <> all(paused) and {may_serve}(id, flow, filter)
            order by group_name desc, opened_at limit breadth / greatest(cardinality(groups), 1) for update skip locked
        ) marker
    );
end $$;

-- A lane as a claim holds it: its one remaining marker, and its group's place in the round.
create type {held_lane} as (
    marker tid, id text, rank bigint, run_at double precision, job_id bigint, task text, tenant text,
    group_name text, flow text, weight integer, turn integer, rewrite boolean, turn_at double precision
);

-- Reduces each lane's markers to the one with the earliest position. `rewrite` says that it has changed, or is
-- so old that it would hold the stream's position back. Only markers opened since the last merge are looked for,
-- because the earlier ones are dead rows that an old snapshot may be keeping.
create function {merge_markers}(markers tid[], after_group text, stale_before double precision)
returns {held_lane}[] language plpgsql as $$
declare
    lanes {held_lane}[];
begin
    markers := markers || array(
        select other.ctid from (
            -- Without `offset 0` the planner would read all of `lane_by_id`, to spare itself a sort.
            select id, min(merged_at) as since from (select * from {lane} where ctid = any(markers) offset 0) locked group by id
        ) own,
        lateral (select ctid from {lane} where id = own.id and opened_at >= own.since for update skip locked) other
        limit cardinality(markers) + 5000
    );
    with held as materialized (
        select *, row_number() over (partition by id order by rank, run_at, job_id) as place,
            lead(true) over (partition by id order by rank, run_at, job_id) as merged
        from (select ctid, * from {lane} where ctid = any(markers) offset 0) locked
    ), duplicates as (
        delete from {lane} where ctid = any(array(select ctid from held where place > 1))
    )
    select array(
        select row(
            ctid, id, rank, run_at, job_id, task, tenant, group_name, flow,
            case when strpos(flow, '"weight":') > 0 then (flow::json ->> 'weight')::integer else 1 end,
            dense_rank() over (order by group_name < after_group, group_name),
            merged is not null or opened_at < stale_before, turn_at
        )::{held_lane}
        from held where place = 1 order by opened_at
    ) into lanes;
    return lanes;
end $$;
