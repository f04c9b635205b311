-- The claim of jobs in lanes, which is where limits are checked. The SQLite twin is store/sqlite/lane_claim.py.
-- Markers and jobs are locked with `skip locked`, so workers take different lanes. Only limits are waited for.

-- LaneRequest in model/claims.py explains the fields.
create type {lane_request} as (
    lease bigint, wanted integer, prompt integer, breadth integer, rank_limit bigint, after_group text, credit integer,
    least_slack double precision, ample_slack double precision, inline_bytes integer
);

-- Locks the first jobs of the lanes that have room, and gives them in the order in which they are to be dealt:
-- by priority, then the groups in turn by weight, then by due time. `heads` has the only job that an ordered lane
-- may offer. `credits` says how many more jobs each one's group may have in the same turn.
create function {lock_offers}(
    r {lane_request}, filter {label_filter}, lanes {held_lane}[], rooms integer[], heads bigint[],
    out jobs tid[], out job_lanes integer[], out credits integer[], out offering integer[], out refused json
) language plpgsql as $$
begin
    with open as (
        select l.*, min(rank) over () as best, count(*) over () as lanes, count(*) over (partition by rank) as in_rank,
            weight::float8 / count(*) over (partition by rank, turn) as share
        from unnest(lanes) with ordinality l where rooms[l.ordinality] > 0
    ), deep as materialized (
        -- The best rank may fill the claim. A worse one offers a few jobs for each of its lanes.
        select *, least(rooms[ordinality], case when r.wanted * open.lanes <= 256 then r.wanted else ceil(
            case when rank = best then r.wanted else in_rank * least(r.wanted::float8 / open.lanes, 4) end
            * share / sum(share) over (partition by rank) - 1e-6
        ) end)::integer as depth
        from open
    ), offers as materialized (
        select l.ordinality::integer as n, l.turn, l.weight, l.group_name = r.after_group as resumes, j.*,
            j.place = l.depth and l.depth < rooms[l.ordinality] as cuts
        from deep l, lateral (
            select tid, rank, run_at, id, row_number() over () as place,
                filter.mark = '' or not starts_with(l.id, '*') or {has_labels}(flow, filter) as fits
            from (
                select ctid as tid, rank, run_at, id, flow from {job}
                where state = 'ready' and lane = l.id and (rank, run_at, id) >= (l.rank, l.run_at, l.job_id)
                    and rank <= r.rank_limit and heads[l.ordinality] is null
                order by rank, run_at, id limit l.depth for update skip locked
            ) first_few
            union all
            -- The head of a line goes next whatever its own priority, so it takes the rank of its lane.
            select tid, l.rank, run_at, id, 1, filter.mark = '' or not starts_with(l.id, '*') or {has_labels}(flow, filter)
            from (
                select ctid as tid, run_at, id, flow from {job}
                where id = heads[l.ordinality] and case when lane = l.id then state = 'ready' end for update skip locked
            ) head
        ) j
    ), numbered as (
        select tid, n, rank, turn, weight, run_at, id,
            row_number() over (partition by rank, turn order by run_at, id) - 1
                + case when resumes and r.credit between 1 and weight then weight - r.credit else 0 end as place
        from offers
        -- A lane that was read to its depth has more jobs of that rank, and no worse one may pass them.
        where fits and rank <= (select coalesce(min(rank), 2147483648) from offers where cuts)
    )
    select
        array_agg(tid), array_agg(n), array_agg(weight - 1 - place % weight),
        array(select n from offers where place = 1),
        (select json_agg(json_build_array((lanes[n]).id, rank, run_at, id)) from (
            select distinct on (n) * from offers where not fits order by n, place
        ) first_refused)
    into jobs, job_lanes, credits, offering, refused
    from (select * from numbered order by rank, place / weight, turn, run_at, id) dealt;
end $$;

-- Moves the markers of `changed` lanes to their first ready jobs, or drops those of lanes that have none.
-- A lane that offered nothing although it had room and jobs is left to rest: other transactions have them locked.
create function {move_markers}(
    lanes {held_lane}[], changed integer[], taken integer[], gates text[], starved boolean[]
) returns table (n integer, gate text, task text, rank bigint, turn_at double precision, reranked boolean)
language plpgsql as $$
#variable_conflict use_column
declare
    moment double precision := {now};
begin
    return query
    with next as materialized (
        select given.n, (l).marker, (l).group_name, (l).rank as old_rank, head.*, given.place,
            coalesce(gates[given.n], case when starved[given.n] and head.rank <= (l).rank then '' end) as gate
        from (select n, place, lanes[n] as l from unnest(changed) with ordinality u (n, place) offset 0) given
        left join lateral (
            select rank, run_at, id from {job}
            where state = 'ready' and lane = (l).id and (rank, run_at, id) >= ((l).rank, (l).run_at, (l).job_id)
            order by rank, run_at, id limit 1
        ) head on true
    ), emptied as (
        delete from {lane} where ctid = any(array(select marker from next where id is null))
    ), moved as (
        update {lane} l set
            rank = next.rank, run_at = next.run_at, job_id = next.id, gate = next.gate,
            turn_at = case when next.group_name = '' then next.run_at when taken[next.n] > 0 then moment else l.turn_at end,
            opened_at = moment + 1e-6 * place, merged_at = moment
        from next where l.ctid = next.marker and next.id is not null
        returning next.n, l.gate::text collate "default", l.task::text collate "default", l.rank, l.turn_at, l.rank <> old_rank
    )
    select * from moved;
end $$;

-- Gives the claims, and a report that LaneReport in model/claims.py explains.
create function {claim_from_lanes}(
    request_json text, streams_json text, filter_json text,
    out moment double precision, out headers text, out arguments text, out report text
) language plpgsql {pinned_plans} set extra_float_digits = 1 set lock_timeout = '1s' as $$
declare
    r {lane_request} := json_populate_record(null::{lane_request}, request_json::json);
    filter {label_filter} := json_populate_record(null::{label_filter}, filter_json::json);
    picked record;
    offers record;
    item record;
    lanes {held_lane}[];
    limits {held_limit}[];
    l {held_limit};
    bound jsonb;
    -- One "use" for each limit of each lane. Those of lane n are first_use[n] to last_use[n].
    limit_ids text[];
    use_lane integer[];
    use_limit integer[];
    use_bound jsonb[];
    use_cost bigint[];
    -- The lane may take a job while its limit has admitted less than this.
    use_room bigint[];
    first_use integer[];
    last_use integer[];
    -- By limit.
    admitted bigint[];
    last_bound jsonb[];
    last_room bigint[];
    has_costs boolean[];
    slacks double precision[];
    ample boolean[];
    touched boolean[];
    -- By lane.
    rooms integer[];
    lane_slack double precision[];
    hurried boolean[];
    heads bigint[];
    line_limit integer[];
    taken integer[];
    gate_use integer[];
    gates text[];
    starved boolean[];
    -- By job.
    job_lanes integer[];
    jobs tid[];
    chosen tid[] := '{}';
    sources integer[] := '{}';
    changed integer[] := '{}';
    locked_at double precision;
    horizon bigint;
    n integer;
    k integer;
    u integer;
    need bigint;
    last_job integer;
    furthest integer := 0;
    has_more boolean;
    rests boolean := false;
    reranked json[] := '{}';
    wake_at double precision[];
begin
    moment := {now};
    picked := {lock_lanes}(
        {streams}(streams_json), filter, r.breadth, r.after_group || case when r.credit > 0 then '' else chr(1) end, r.rank_limit);
    if cardinality(picked.markers) = 0 then
        report := json_strip_nulls(json_build_object('heads', picked.heads, 'group', picked.last_group));
        return;
    end if;
    r.rank_limit := picked.rank_limit;
    lanes := {merge_markers}(
        picked.markers, r.after_group || case when r.credit > 0 then '' else chr(1) end,
        case when picked.crowded then '-infinity' else moment - 1 end);

    with uses as materialized (
        select held.ordinality as n, own.*, dense_rank() over (order by own.id collate "C") as k
        from unnest(lanes) with ordinality held, {limits_of}(held.flow, held.tenant) own
        where held.flow like '{"limits":%'
    )
    select
        array_agg(each_use.n), array_agg(each_use.k), array_agg(each_use.bound), array_agg(each_use.cost),
        array(select min(id) from uses group by uses.k order by uses.k)
    into use_lane, use_limit, use_bound, use_cost, limit_ids from (select * from uses order by uses.n) each_use;
    limits := case when use_lane is not null then {lock_limits}(limit_ids) else '{}' end;
    -- A job's slack counts from here, so that a wait for a limit's lock does not use it up.
    locked_at := {clock_now}();

    admitted := array_fill(0, array[cardinality(limits)]);
    last_room := admitted;
    last_bound := array_fill(null::jsonb, array[cardinality(limits)]);
    slacks := array_fill(null::float8, array[cardinality(limits)]);
    wake_at := slacks;
    touched := array_fill(false, array[cardinality(limits)]);
    ample := touched;
    has_costs := touched;
    taken := array_fill(0, array[cardinality(lanes)]);
    last_use := taken;
    first_use := array_fill(1, array[cardinality(lanes)]);
    rooms := array_fill(r.wanted, array[cardinality(lanes)]);
    lane_slack := array_fill(null::float8, array[cardinality(lanes)]);
    heads := array_fill(null::bigint, array[cardinality(lanes)]);
    gates := array_fill(null::text, array[cardinality(lanes)]);
    gate_use := array_fill(null::integer, array[cardinality(lanes)]);
    line_limit := gate_use;
    hurried := array_fill(false, array[cardinality(lanes)]);
    use_room := use_cost;

    -- How much room each limit has for each lane. Lanes may declare different bounds for one limit.
    for u in 1 .. coalesce(cardinality(use_lane), 0) loop
        n := use_lane[u];
        k := use_limit[u];
        if use_bound[u] is distinct from last_bound[k] then
            l := limits[k];
            last_bound[k] := use_bound[u];
            bound := use_bound[u] || coalesce(l.override, '{}');
            last_room[k] := case when l.paused_until > locked_at then 0 else {concurrency_of}(bound) - l.running end;
            has_costs[k] := has_costs[k] or l.has_costs;
            if bound ? 'rate' then
                item := {rate_room}(l.starts, (bound -> 'rate')::integer, (bound -> 'per')::float8, locked_at);
                last_room[k] := least(last_room[k], item.room);
                -- A job holds its place in the window until its slack is over, which costs nothing far from the rate.
                ample[k] := item.room - r.wanted * use_cost[u] >= (bound -> 'rate')::integer / 2;
                slacks[k] := greatest(
                    slacks[k], case when ample[k] then r.ample_slack else r.least_slack end,
                    least((bound -> 'per')::float8 / 100, 10));
            end if;
        end if;
        if use_cost[u] > 1 or has_costs[k] then
            l := limits[k];
            has_costs[k] := true;
            need := greatest(use_cost[u], 1);
            -- No lane passes one that waits, or cheap jobs would use up the room that a costly one needs.
            use_room[u] := case when l.paused_until > locked_at or (
                select true from {lane}
                where gate = l.id and (rank, turn_at) >= (l.waiting_rank, l.waiting_turn)
                    and (rank, turn_at, job_id) < ((lanes[n]).rank, (lanes[n]).turn_at, (lanes[n]).job_id)
                order by rank, turn_at, job_id limit 1
            ) then 0 else ({room_for_cost}(l, use_bound[u], need, locked_at)).room end;
            rooms[n] := least(rooms[n], greatest(use_room[u], 0) / need);
            use_room[u] := use_room[u] - need + 1;
        else
            use_room[u] := last_room[k];
            rooms[n] := least(rooms[n], greatest(last_room[k], 0));
        end if;
        lane_slack[n] := least(lane_slack[n], slacks[k]);
        if use_bound[u] ? 'ordered' then
            line_limit[n] := k;
        end if;
        if last_use[n] = 0 then
            first_use[n] := u;
        end if;
        last_use[n] := u;
    end loop;
    if 0 < any(line_limit) then
        horizon := {line_horizon}();
        heads := array(
            select case when given.k is not null and rooms[given.n] > 0 then coalesce((
                select head from {line_head}((limits[given.k]).id, (limits[given.k]).line_floor, (limits[given.k]).line_horizon)
            ), 0) end
            from unnest(line_limit) with ordinality given (k, n)
        );
    end if;

    -- Deal the jobs. Those with little slack must start at once, so only `prompt` of them are taken.
    offers := {lock_offers}(r, filter, lanes, rooms, heads);
    jobs := offers.jobs;
    job_lanes := offers.job_lanes;
    <<dealing>>
    for job in 1 .. coalesce(cardinality(jobs), 0) loop
        n := job_lanes[job];
        for u in first_use[n] .. last_use[n] loop
            continue dealing when admitted[use_limit[u]] >= use_room[u];
        end loop;
        if lane_slack[n] < r.ample_slack then
            continue when r.prompt = 0;
            r.prompt := r.prompt - 1;
        end if;
        for u in first_use[n] .. last_use[n] loop
            admitted[use_limit[u]] := admitted[use_limit[u]] + use_cost[u];
        end loop;
        taken[n] := taken[n] + 1;
        chosen := chosen || jobs[job];
        sources := sources || n - 1;
        last_job := job;
        exit when cardinality(chosen) = r.wanted;
    end loop;
    if last_job is not null then
        select * into headers, arguments from {start_jobs}(r.lease, chosen, sources, r.inline_bytes);
    end if;

    -- Close the lanes whose limits are full. Among many lanes one that has just been served stays open, because
    -- quick jobs will have ended by its next turn.
    starved := array_fill(true, array[cardinality(lanes)]);
    foreach n in array offers.offering loop
        starved[n] := false;
    end loop;
    has_more := picked.crowded or r.rank_limit < 2147483648;
    for n in 1 .. cardinality(lanes) loop
        if taken[n] = 0 or not picked.crowded then
            for u in first_use[n] .. last_use[n] loop
                if admitted[use_limit[u]] >= use_room[u] then
                    gate_use[n] := u;
                    gates[n] := limit_ids[use_limit[u]];
                end if;
            end loop;
        end if;
        if gates[n] is null and starved[n] and line_limit[n] is not null then
            perform from {job} where id = heads[n] and case when lane = (lanes[n]).id then state = 'ready' end;
            if not found then
                gates[n] := limit_ids[line_limit[n]];
            end if;
        end if;
        if taken[n] > 0 and (lanes[n]).turn > furthest then
            furthest := (lanes[n]).turn;
            k := n;
        end if;
        if taken[n] > 0 or starved[n] or gates[n] is not null or (lanes[n]).rewrite then
            changed := changed || n;
        else
            has_more := true;
        end if;
    end loop;
    if furthest > 0 and picked.last_group is not null and furthest > (lanes[job_lanes[last_job]]).turn then
        r.after_group := (lanes[k]).group_name;  -- a second round must not take the turn back from later groups
        r.credit := 0;
    elsif furthest > 0 then
        r.after_group := (lanes[job_lanes[last_job]]).group_name;
        r.credit := offers.credits[last_job];
    end if;

    for item in select * from {move_markers}(lanes, changed, taken, gates, starved) loop
        if item.gate is null then
            has_more := true;
            if item.reranked then
                reranked := reranked || json_build_array(item.task, item.rank);
            end if;
        elsif item.gate = '' then
            rests := true;
        else
            k := coalesce(use_limit[gate_use[item.n]], line_limit[item.n]);
            l := limits[k];
            l.waiting_rank := least(l.waiting_rank, item.rank);
            l.waiting_turn := least(l.waiting_turn, item.turn_at);
            limits[k] := l;
            touched[k] := true;
            last_bound[k] := coalesce(use_bound[gate_use[item.n]], last_bound[k]);
        end if;
    end loop;
    if horizon is not null then
        for n in 1 .. cardinality(lanes) loop
            continue when (heads[n] > 0) is not true;
            l := limits[line_limit[n]];
            l.line_floor := heads[n];
            l.line_horizon := horizon;
            limits[line_limit[n]] := l;
        end loop;
    end if;
    for k in 1 .. cardinality(limits) loop
        continue when admitted[k] = 0 and not touched[k];
        l := limits[k];
        l.bound := last_bound[k];
        l.running := l.running + admitted[k];
        l.has_costs := has_costs[k];
        if slacks[k] is not null then
            bound := last_bound[k] || coalesce(l.override, '{}');
            if admitted[k] > 0 and bound ? 'rate' then
                l.starts := {add_starts}(
                    l.starts, admitted[k], locked_at + slacks[k], (bound -> 'per')::float8, locked_at, ample[k]);
            end if;
            if touched[k] and bound ? 'rate' then
                wake_at[k] := ({rate_room}(l.starts, (bound -> 'rate')::integer, (bound -> 'per')::float8, locked_at)).free_at;
            end if;
        end if;
        if touched[k] and has_costs[k] then
            wake_at[k] := locked_at + 0.02;  -- `release_limits` works out when the first closed lane will fit
        end if;
        touched[k] := true;
        limits[k] := l;
    end loop;
    if true = any(touched) then
        perform {save_limits}(array(select limits[given.k] from unnest(touched) with ordinality given (saves, k) where saves));
    end if;
    insert into {hint} (at, kind, subject)
    select at, 'limit', id from unnest(wake_at, limit_ids) timer (at, id) where at is not null
    union all select moment + 0.25, 'limit', '' where rests;

    report := json_strip_nulls(json_build_object(
        'heads', picked.heads, 'group', r.after_group, 'credit', r.credit, 'has_more', has_more, 'reranked', reranked,
        'lanes', array(
            select json_build_array(task, lane_slack[ordinality] + (locked_at - moment), rooms[ordinality])
            from unnest(lanes) with ordinality
        ),
        'refused', offers.refused, 'wake_at', least((select min(at) from unnest(wake_at) at), case when rests then moment + 0.25 end)
    ));
end $$;
