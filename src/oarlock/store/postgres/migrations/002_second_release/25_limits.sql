-- Limits: locking them, their room, and opening the lanes that wait for them.
-- The SQLite twin of these rules is store/sqlite/limits.py.

create function {limits_of}(flow text, tenant text) returns table (id text, bound jsonb, cost bigint)
language sql immutable as $$
    select
        case when tenant = '' or bound ? 'shared' then '' else tenant || chr(31) end || (bound ->> 'name'),
        case when bound ? 'cost' then bound - 'cost' else bound end, coalesce((bound -> 'cost')::bigint, 1)
    from jsonb_array_elements(flow::jsonb -> 'limits') bound
$$;

create function {concurrency_of}(bound jsonb) returns integer language sql immutable
as $$ select case when bound ? 'ordered' then 1 else (bound -> 'concurrency')::integer end $$;

-- A row of `limiter` and where it is. `tid` is null if it is yet to be inserted.
create type {held_limit} as (
    tid tid, id text, bound text, override jsonb, starts text, running bigint, changed_at double precision,
    waiting_rank bigint, waiting_turn double precision, line_floor bigint, line_horizon bigint,
    paused_until double precision, has_costs boolean
);

-- `now` is when the statement began, and a limit may have changed since. Whoever has locked one judges it by this
-- time, or a pause whose hint has already been acted on would still seem to hold, and keep lanes closed for good.
create function {clock_now}() returns double precision language sql volatile
as $$ select {now} + date_part('epoch', clock_timestamp() - statement_timestamp()) $$;

-- `ids` must be sorted, so that no two callers deadlock. Gives one for each, in that order.
create function {lock_limits}(ids text[]) returns {held_limit}[] language plpgsql as $$
declare
    limits {held_limit}[];
    missing boolean;
begin
    select
        array_agg(row(
            l.ctid, wanted, bound, override::jsonb, starts, coalesce(running, 0), changed_at, waiting_rank, waiting_turn,
            -- A dump restored in another cluster has transaction ids that mean nothing there.
            case when line_horizon <= (select {line_horizon}()) then line_floor end, line_horizon,
            coalesce(paused_until, 0), coalesce(has_costs, false)
        )::{held_limit}), bool_or(l.ctid is null)
    into limits, missing
    from unnest(ids) wanted
    left join lateral (select ctid, * from {limiter} where id = wanted order by version desc limit 1 for update) l on true;
    if missing then
        -- `limiter` has no unique index, so this lock keeps two transactions from inserting one limit. Its holder
        -- must not wait for a row, as that row's holder may be waiting here.
        perform pg_advisory_xact_lock(hashtext('oarlock new limits of {schema}'));
        perform from unnest(limits) absent, lateral (
            select from {limiter} where id = absent.id order by version desc limit 1 for update nowait
        ) inserted_meanwhile where absent.tid is null;
        if found then
            return {lock_limits}(ids);
        end if;
    end if;
    return coalesce(limits, '{}');
end $$;

create function {save_limits}(limits {held_limit}[]) returns void language plpgsql as $$
declare
    moment double precision := {now};
begin
    with given as materialized (
        select *, case when starts is null then moment else greatest(
            moment, {last_start}(starts) + coalesce((override -> 'per')::float8, (bound::jsonb -> 'per')::float8, 0)
        ) end as idle_at
        from unnest(limits)
    ), changed as (
        update {limiter} l set
            version = version + 1, bound = g.bound, override = g.override, starts = g.starts, running = g.running,
            changed_at = moment, idle_at = g.idle_at, waiting_rank = g.waiting_rank, waiting_turn = g.waiting_turn,
            line_floor = g.line_floor, line_horizon = g.line_horizon, has_costs = g.has_costs
        from given g where l.ctid = g.tid
    )
    insert into {limiter} (
        id, bound, starts, running, changed_at, idle_at, waiting_rank, waiting_turn, line_floor, line_horizon, has_costs
    )
    select id, bound, starts, running, moment, idle_at, waiting_rank, waiting_turn, line_floor, line_horizon, has_costs
    from given where tid is null;
end $$;

-- `starts` is a JSON array of [the latest time at which they may start, the jobs' cost], oldest first.
create function {start_pairs}(starts text) returns double precision[] language sql immutable
as $$ select translate(coalesce(starts, '[]'), '[]', '{}')::double precision[] $$;

create function {last_start}(starts text) returns double precision language sql immutable
as $$ select split_part(split_part(starts, '[', -1), ',', 1)::double precision $$;

-- How many jobs a rate allows now and, if none, when it next allows one.
create function {rate_room}(
    starts text, rate bigint, per double precision, moment double precision,
    out room bigint, out free_at double precision
) language plpgsql immutable as $$
declare
    pairs double precision[] := {start_pairs}(starts);
begin
    room := rate;
    for n in reverse coalesce(array_length(pairs, 1), 0) .. 1 loop
        exit when pairs[n][1] + per <= moment;
        room := room - pairs[n][2];
        if room <= 0 then
            room := 0;
            free_at := pairs[n][1] + per;
            return;
        end if;
    end loop;
end $$;

-- How much of a limit is free, for a job of this cost. One that costs more than an override allows would never
-- start, so it may have the whole limit to itself. `free_at` is when the rate next has room for it.
create function {room_for_cost}(
    l {held_limit}, declared jsonb, cost bigint, moment double precision, out room bigint, out free_at double precision
) language plpgsql immutable as $$
declare
    bound jsonb := declared || coalesce(l.override, '{}');
    rate bigint := greatest((bound -> 'rate')::bigint, cost);
begin
    if bound ?| '{concurrency,ordered}' then
        room := greatest({concurrency_of}(bound), cost) - l.running;
    end if;
    if bound ? 'rate' then
        room := least(room, ({rate_room}(l.starts, rate, (bound -> 'per')::float8, moment)).room);
        if room < cost then
            free_at := ({rate_room}(l.starts, rate - cost + 1, (bound -> 'per')::float8, moment)).free_at;
        end if;
    end if;
end $$;

-- How many of a limit's closed lanes have room for a job each. It stops at the first that has none, or cheap
-- jobs would keep a costly one waiting for ever.
create function {lanes_that_fit}(l {held_limit}, moment double precision, out lanes integer, out free_at double precision)
language plpgsql as $$
declare
    need bigint;
    spent bigint := 0;
    fit record;
begin
    lanes := 0;
    for need in
        select (select greatest(cost, 1) from {limits_of}(flow, tenant) own where own.id = l.id) from {lane}
        where gate = l.id and (rank, turn_at) >= (l.waiting_rank, l.waiting_turn) order by rank, turn_at, job_id limit 250
    loop
        fit := {room_for_cost}(l, l.bound::jsonb, need, moment);
        spent := spent + need;
        if spent > fit.room then
            free_at := fit.free_at;
            return;
        end if;
        lanes := lanes + 1;
    end loop;
    lanes := greatest(lanes, 1);  -- so that `release_limits` finds that no lane waits
end $$;

-- Times are rounded up to keep the list short: by 0.5% of the window, or by 6% while the rate is far from binding.
create function {add_starts}(
    starts text, jobs bigint, start_by double precision, per double precision, moment double precision, ample boolean
) returns text language plpgsql immutable as $$
declare
    pairs double precision[] := {start_pairs}(starts);
    last integer := coalesce(array_length(pairs, 1), 0);
    first integer := 1;
    step double precision := greatest(per / case when ample and last > 16 then 16 else 200 end, 1e-6);
begin
    if pairs[last][1] >= start_by then
        pairs[last][2] := pairs[last][2] + jobs;
    else
        pairs := pairs || array[[ceil(start_by / step) * step, jobs]];
    end if;
    while pairs[first][1] + per <= moment loop
        first := first + 1;
    end loop;
    return translate(pairs[first:]::text, '{}', '[]');
end $$;

-- Takes back the places of jobs that never started, from the earliest entries that can be theirs. Once a window
-- has passed since the claim, their own entry may be gone, and a later one would belong to a job that did start.
create function {refund_starts}(
    starts text, jobs bigint, claimed_at double precision, per double precision, moment double precision
) returns text language plpgsql immutable as $$
declare
    pairs double precision[] := {start_pairs}(starts);
    refunded bigint;
begin
    if starts is null or (claimed_at + per > moment) is not true then
        return starts;
    end if;
    for n in 1 .. array_length(pairs, 1) loop
        continue when pairs[n][1] < claimed_at;
        refunded := least(jobs, pairs[n][2]);
        pairs[n][2] := pairs[n][2] - refunded;
        jobs := jobs - refunded;
    end loop;
    return translate(pairs::text, '{}', '[]');
end $$;

-- Only the `running` jobs can have yet to start. They keep the latest times, and the others count as starting now,
-- or a rate that binds would lose each job's unused slack in every window. Far from the rate, a long list is left
-- alone, as in `add_starts`.
create function {trim_slack}(
    starts text, running bigint, rate bigint, per double precision, moment double precision
) returns text language plpgsql immutable as $$
declare
    pairs double precision[] := {start_pairs}(starts);
    last integer := array_length(pairs, 1);
    step double precision := greatest(per / 200, 1e-6);
    started_by double precision := ceil(moment / step) * step;
    later double precision[] := '{}';
    started bigint := 0;
    kept bigint;
begin
    if last > 16 and ({rate_room}(starts, rate, per, moment)).room >= rate / 2 then
        return starts;
    end if;
    while pairs[last][1] >= started_by loop
        kept := least(pairs[last][2], greatest(running, 0));
        if kept > 0 then
            later := array[[pairs[last][1], kept]] || later;
        end if;
        running := running - kept;
        started := started + pairs[last][2] - kept;
        last := last - 1;
    end loop;
    return case when started = 0 then starts
        else translate((pairs[:last] || array[[started_by, started]] || later)::text, '{}', '[]') end;
end $$;

-- Every transaction before this one has ended, so its place in a line is visible to the statements that follow.
create function {line_horizon}() returns bigint language sql stable
as $$ select pg_snapshot_xmin(pg_current_snapshot())::text::bigint $$;

-- The lowest committed job of an ordered limit. The line is read from `floor`, its last known head, past the dead
-- rows that an old snapshot keeps. A job below `floor` can only have joined in a transaction from `horizon` on.
create function {line_head}(line_id text, floor bigint, horizon bigint) returns table (head bigint)
language sql stable as $$
    select min(job_id) from (
        (select job_id from {line} where limit_id = line_id and job_id >= coalesce(floor, 0) order by job_id limit 1)
        union all
        (select job_id from {line} where limit_id = line_id and joined_in >= horizon and job_id < floor order by joined_in)
    ) candidates
$$;

-- Gives back `freed` places of each limit and its `unstarted` starts, which are JSON pairs of [claimed at, cost].
-- A negative cost is what a job used beyond its own.
-- Then opens as many of its closed lanes as it has room for, and says whether there were any. `ids` are sorted.
create function {release_limits}(ids text[], freed bigint[], unstarted json[] default null) returns boolean
language plpgsql set lock_timeout = '1s' set extra_float_digits = 1 as $$
declare
    limits {held_limit}[] := {lock_limits}(ids);
    moment double precision := {clock_now}();
    l {held_limit};
    bound jsonb;
    room bigint;
    rooms integer[] := array_fill(0, array[cardinality(ids)]);
    wake_at double precision[] := array_fill(null::double precision, array[cardinality(ids)]);
    heads bigint[] := '{}';
    item record;
    opened boolean := false;
begin
    for n in 1 .. cardinality(ids) loop
        l := limits[n];
        l.running := l.running - freed[n];
        if l.waiting_rank is not null or l.starts is not null or unstarted[n] is not null then
            bound := coalesce(l.bound::jsonb, '{}') || coalesce(l.override, '{}');
        end if;
        if unstarted[n] is not null then
            for item in select (pair ->> 0)::float8 as at, (pair ->> 1)::bigint as cost
                from json_array_elements(unstarted[n]) pair
            loop
                l.starts := case when item.cost < 0 and bound ? 'rate'
                    then {add_starts}(l.starts, -item.cost, moment, (bound -> 'per')::float8, moment, false)
                    else {refund_starts}(l.starts, item.cost, item.at, (bound -> 'per')::float8, moment)
                end;
            end loop;
        end if;
        if l.starts is not null and freed[n] > 0 and bound ? 'rate' and {last_start}(l.starts) > moment then
            l.starts := {trim_slack}(l.starts, l.running, (bound -> 'rate')::bigint, (bound -> 'per')::float8, moment);
        end if;
        if l.waiting_rank is null or l.paused_until > moment then
            null;  -- whoever paused it left a hint for when the pause ends
        elsif l.has_costs then
            item := {lanes_that_fit}(l, moment);
            rooms[n] := item.lanes;
            wake_at[n] := item.free_at;
        else
            room := least({concurrency_of}(bound) - l.running, 250);
            if bound ? 'rate' then
                item := {rate_room}(l.starts, (bound -> 'rate')::integer, (bound -> 'per')::float8, moment);
                room := least(room, item.room);
                wake_at[n] := item.free_at;
            end if;
            -- The lanes opened last time have not used the room: they are empty, or no worker serves them.
            rooms[n] := case when room > 0 and freed[n] = 0 and l.changed_at < moment - 0.015 then 250 else room end;
        end if;
        limits[n] := l;
    end loop;

    if 0 < any(rooms) then
        update {lane} set gate = null, opened_at = moment where ctid = any(array(
            select marker.ctid from unnest(limits) with ordinality held, lateral (
                select ctid from {lane}
                where gate = held.id and (rank, turn_at) >= (held.waiting_rank, held.waiting_turn)
                order by rank, turn_at, job_id limit rooms[held.ordinality] for update skip locked
            ) marker
            where rooms[held.ordinality] > 0
        ));
        opened := found;
        for item in
            select held.ordinality as n, waiting.*, case when waiting.flow like '%"ordered":%' then (
                select head from {line_head}(held.id, held.line_floor, held.line_horizon)
            ) end as head
            from unnest(limits) with ordinality held left join lateral (
                select rank, turn_at, flow from {lane}
                where gate = held.id and (rank, turn_at) >= (held.waiting_rank, held.waiting_turn)
                order by rank, turn_at limit 1
            ) waiting on true
            where rooms[held.ordinality] > 0
        loop
            l := limits[item.n];
            l.waiting_rank := item.rank;
            l.waiting_turn := item.turn_at;
            limits[item.n] := l;
            if item.head is not null then
                heads := heads || item.head;  -- only its lane can move, wherever that is among those that wait
            elsif item.rank is not null then
                wake_at[item.n] := moment + 0.02;  -- in case the lanes just opened leave the room unused
            end if;
        end loop;
        if cardinality(heads) > 0 then
            perform {announce}(heads);
        end if;
    end if;
    perform {save_limits}(array(select held from unnest(limits) held where tid is not null or running > 0));
    insert into {hint} (at, kind, subject)
    select at, 'limit', id from unnest(wake_at, ids) timer (at, id) where at is not null;
    return opened or cardinality(heads) > 0;
end $$;

-- Acts on the due hints about limits, and says whether there may be more. A `limit` hint names limits to look at
-- again, or is empty for the lanes at rest. A `release` hint is a JSON array of [limit, claimed at, cost, refund].
create function {wake_limits}(since double precision, most integer, wake boolean) returns boolean
language plpgsql {pinned_plans} set extra_float_digits = 1 as $$
declare
    moment double precision := {now};
    taken integer;
    ids text[];
    freed bigint[];
    unstarted json[];
    opened boolean := false;
begin
    with hints as (
        delete from {hint} where ctid = any(array(
            select ctid from {hint} where at between since and moment and kind in ('limit', 'release')
            order by at limit most for update skip locked
        ))
        returning kind, subject
    ), changes (id, at, jobs, unstarted) as (
        select unnest(string_to_array(subject, chr(30))), 0, 0, 0 from hints where kind = 'limit'
        union all
        select '', 0, 0, 0 from hints where subject = ''
        union all
        select change ->> 0, (change ->> 1)::float8, (change ->> 2)::bigint, (change ->> 3)::bigint
        from hints, json_array_elements(case when kind = 'release' then subject::json end) change
    )
    select (select count(*) from hints), array_agg(id), array_agg(jobs), array_agg(refunds)
    into taken, ids, freed, unstarted from (
        select id, sum(jobs) as jobs, json_agg(json_build_array(at, c.unstarted)) filter (where c.unstarted <> 0) as refunds
        from changes c group by id order by id collate "C"
    ) by_limit;
    if ids[1] = '' then
        update {lane} set gate = null, opened_at = moment
        where ctid = any(array(select ctid from {lane} where gate = '' for update skip locked));
        opened := found;
        insert into {hint} (at, kind, subject)
        select moment + 0.25, 'limit', '' where (select true from {lane} where gate = '' limit 1);
    end if;
    if taken > 0 then
        opened := {release_limits}(ids, freed, unstarted) or opened;
    end if;
    if opened and wake then
        perform {ring}('work');
    end if;
    return taken = most;
end $$;
