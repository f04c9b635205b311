-- Enqueueing. `put` and `put_many` keep the arguments that version 1's producers give them.
-- The SQLite twin of the rules of keys is the view `put`.

-- The row that a spec stands for, with its queue's defaults applied.
create type {draft} as (
    rank bigint, run_at double precision, state text, queue text, task text, tenant text, blocked_on text,
    expires_at double precision, timeout double precision, retention double precision, retry text, dead_letter text,
    key text, append text, lane text, flow text, parent_id bigint, meta text, line text
);

create function {drafts}(specs {spec}[], moment double precision) returns {draft}[] language plpgsql stable as $$
begin
    return array(
        select row(
            -coalesce(s.priority, q.priority, 0), due,
            case when s.blocked_on is not null then 'blocked' when due > moment then 'scheduled' else 'ready' end,
            queue_name, s.task, coalesce(s.tenant, ''), s.blocked_on,
            coalesce(s.expires_at, moment + s.expires, greatest(due, moment) + q.expires),
            coalesce(s.timeout, q.timeout),
            -- A throttled enqueue answers with this job, which must therefore outlast the period.
            case when s.throttle is null then coalesce(s.retention, q.retention)
                else greatest(coalesce(s.retention, q.retention, 604800), s.throttle) end,
            coalesce(s.retry, q.retry), nullif(coalesce(s.dead_letter, q.dead_letter), ''), s.key, s.append,
            {lane_of}(queue_name, s.task, coalesce(s.tenant, ''), s.flow), s.flow, s.parent_id, s.meta, s.line
        )::{draft}
        from (
            select *, coalesce(queue, 'default') as queue_name, coalesce(run_at, moment + coalesce(delay, 0)) as due
            from unnest(specs)
        ) s
        left join lateral (select * from {queue} where name = s.queue_name offset 0) q on true
    );
end $$;

-- Inserts job n with the id ids[n], from the draft numbered picks[n]. A job with a null id is left out.
create function {insert_jobs}(drafts {draft}[], picks integer[], all_args text[], ids bigint[]) returns void
language plpgsql as $$
declare
    moment double precision := {now};
    in_lanes bigint[];
begin
    with given as not materialized (
        select drafts[unnest(picks)] as j, unnest(ids) as id, unnest(all_args) as args offset 0
    ), inserted as (
        insert into {job} (
            id, rank, run_at, created_at, state, queue, task, tenant, args, blocked_on, expires_at,
            timeout, retention, retry, dead_letter, key, append, lane, flow, parent_id, meta
        )
        select
            id, (j).rank, (j).run_at, moment, (j).state, (j).queue, (j).task, (j).tenant, args, (j).blocked_on,
            (j).expires_at, (j).timeout, (j).retention, (j).retry, (j).dead_letter, (j).key, (j).append, (j).lane,
            (j).flow, (j).parent_id, (j).meta
        from given where id is not null
        returning id, lane
    )
    select array_agg(id) into in_lanes from inserted where lane is not null;
    if in_lanes is not null then
        insert into {line} (limit_id, job_id)
        select (drafts[pick]).line, id from unnest(picks, ids) given (pick, id)
        where id is not null and (drafts[pick]).line is not null;
        perform {announce}(in_lanes);
    end if;
end $$;

-- Locks the batch's keys in the order that every producer uses, so two batches cannot deadlock. Gives `ids` with a
-- null for each job that has a key in common with a stored job or an earlier one of the batch.
create function {take_keys}(specs {spec}[], picks integer[], ids bigint[]) returns bigint[] language plpgsql as $$
declare
    moment double precision := {now};
    contested bigint[];
begin
    with wanted as materialized (
        select k.key collate "C", k.kind, coalesce((s).tenant, '') collate "C" as tenant, id, k.expires_at
        from (select specs[unnest(picks)] as s, unnest(ids) as id offset 0) given, lateral (values
            ('idempotency', (s).idempotency_key, null),
            ('key', (s).key, null),
            ('throttle', case when (s).throttle is not null then (s).key end, moment + (s).throttle)
        ) k (kind, key, expires_at)
        where k.key is not null
    ), taken as (
        insert into {job_key} (key, kind, tenant, job_id, expires_at)
        select distinct on (key, kind, tenant) * from wanted order by key, kind, tenant, id
        on conflict (key, kind, tenant) do update set job_id = null where false
        returning job_id
    )
    select case when (select count(*) from taken) < (select count(*) from wanted)
        then array(select distinct id from (select id from wanted except all select job_id from taken) lost)
    end into contested;
    if contested is null then
        return ids;
    end if;
    -- `put_contested` decides what becomes of a contested job, so it keeps none of the keys that it did get.
    update {job_key} set job_id = null where ctid = any(array(
        select k.ctid from (select specs[unnest(picks)] as s, unnest(ids) as id offset 0) given, lateral (
            select ctid from {job_key}
            where key in ((s).key, (s).idempotency_key) and tenant = coalesce((s).tenant, '') and job_id + 0 = id offset 0
        ) k
        where id in (select unnest(contested)) is true
    ));
    return array(select case when id not in (select unnest(contested)) then id end from unnest(ids) id);
end $$;

-- Enqueues one job whose keys are locked. Gives its id, which is negated unless it is `new_id`.
create function {put_contested}(s {spec}, j {draft}, new_args text, new_id bigint) returns bigint
language plpgsql as $$
declare
    moment double precision := {now};
    replaces boolean := coalesce(s.on_conflict, 'skip') <> 'skip';
    put_id bigint;
    underway_id bigint;
    waiting_id bigint;
begin
    if s.idempotency_key is not null or s.throttle > 0 then
        select k.job_id into put_id
        from (values ('idempotency', s.idempotency_key), ('throttle', case when s.throttle > 0 then s.key end))
            wanted (kind, key),
            lateral (
                select job_id, expires_at from {job_key}
                where key = wanted.key and kind = wanted.kind and tenant = j.tenant offset 0
            ) k
        where coalesce(k.expires_at > moment, true)
            and (exists (select from {job} where id = k.job_id offset 0)
                or exists (select from {history} where id = k.job_id offset 0))
        limit 1;
    end if;

    if put_id is null then
        while s.key is not null loop
            select
                max(id) filter (where lease is not null or suspended),
                coalesce(
                    max(id) filter (where blocked_on = 'key'),
                    max(id) filter (where lease is null and not suspended))
            into underway_id, waiting_id
            from {job} where key = s.key and tenant = j.tenant and blocked_on is distinct from 'cancel';
            -- A job that cannot be replaced has just been claimed or cancelled.
            exit when waiting_id is null or not replaces or {replace_job}(waiting_id, s, j, new_args);
        end loop;
        put_id := coalesce(
            waiting_id, case when not replaces and s.key_while is distinct from 'waiting' then underway_id end, new_id);
        if put_id = new_id then
            if underway_id is not null then
                j.state := 'blocked';
                j.blocked_on := 'key';
                insert into {hint} (at, kind, subject) values (moment, 'key', j.tenant || chr(31) || j.key);
            end if;
            perform {insert_jobs}(array[j], '{1}', array[new_args], array[new_id]);
        end if;
        if put_id = new_id or replaces then
            -- Written even where nothing reads it, so that a rival's older snapshot fails to serialise.
            update {job_key} set job_id = put_id where key = s.key and kind = 'key' and tenant = j.tenant;
            if s.throttle is not null then
                update {job_key} set job_id = put_id, expires_at = moment + s.throttle
                where key = s.key and kind = 'throttle' and tenant = j.tenant;
            end if;
        end if;
    end if;

    if s.idempotency_key is not null then
        update {job_key} set job_id = put_id
        where key = s.idempotency_key and kind = 'idempotency' and tenant = j.tenant and job_id is distinct from put_id;
    end if;
    return case when put_id = new_id then put_id else -put_id end;
end $$;

-- Whether appending would lose the waiting job's items, or leave them encrypted in a job that is not.
create function {drops_items}(old {job}, new_args text, new_meta text, field text) returns boolean
language sql immutable set standard_conforming_strings = on as $$
    select coalesce(
        old.meta like '%"encrypted":"%'
            and (old.append is distinct from field or coalesce(new_meta, '') not like '%"encrypted":"%'),
        false
    ) or case
        when json_typeof(replace(new_args, '\u0000', '\ufffd')::json -> field) = 'array' then false
        -- In `add_job` of the graphile-worker interface, a payload that is no array replaces one that is.
        when new_meta like '{"graphile":%' then false
        else coalesce(replace(old.args, '\u0000', '\ufffd')::jsonb -> field @? 'strict $[0]', false)
    end
$$;

-- Overwrites a job that is still waiting, and says whether it was.
create function {replace_job}(job_id bigint, s {spec}, j {draft}, new_args text) returns boolean
language plpgsql as $$
#variable_conflict use_variable
declare
    moment double precision := {now};
    old {job};
begin
    select * into old from {job} where id = job_id and lease is null and not suspended and not cancelling for update;
    if not found then
        return false;
    end if;
    if s.on_conflict = 'preserve_run_at' and old.attempts = 0 then
        j.run_at := old.run_at;
    end if;
    j.run_at := least(j.run_at, old.created_at + s.max_wait);
    if old.claim > 0 then
        -- What earlier attempts saved belongs to the old arguments.
        delete from {checkpoint} saved where saved.job_id = job_id;
        delete from {workflow_step} where workflow_id = job_id;
    end if;
    if s.append is not null then
        perform {require}(s.max_bytes is null or not {drops_items}(old, new_args, j.meta, s.append),
            'append would drop the items of the waiting job: give a list, and the same append and encrypt as that job');
        new_args := {append_list}(old.args, new_args, s.append);
        if octet_length(new_args) > s.max_bytes then
            perform {require}(false, format('with what is appended, args exceed the limit of %s bytes', s.max_bytes));
        end if;
    end if;
    update {job} set
        rank = j.rank, run_at = j.run_at, queue = j.queue, task = j.task, args = new_args, expires_at = j.expires_at,
        state = case when old.blocked_on is not null then 'blocked' when j.run_at > moment then 'scheduled' else 'ready' end,
        timeout = j.timeout, retention = j.retention, retry = j.retry, dead_letter = j.dead_letter, append = j.append,
        lane = j.lane, flow = j.flow, meta = j.meta, attempts = 0, crashes = 0, lone_crashes = 0, last_error = null
    where id = job_id;
    if old.flow is distinct from j.flow then
        with departed as (
            delete from {line} place where place.job_id = job_id and place.limit_id is distinct from j.line
                and place.limit_id = (select id from {limits_of}(old.flow, j.tenant) where bound ? 'ordered')
            returning place.limit_id
        )
        insert into {hint} (at, kind, subject) select moment, 'limit', limit_id from departed;
        insert into {line} (limit_id, job_id) select j.line, job_id where j.line is not null on conflict do nothing;
    end if;
    if j.lane is not null then
        perform {announce}(array[job_id]);
    end if;
    return true;
end $$;

-- Job n has the spec numbered picks[n]. Gives their ids, negated where no job was created.
create function {put_all}(specs {spec}[], picks integer[], all_args text[], wake boolean) returns bigint[]
language plpgsql {pinned_plans} as $$
declare
    moment double precision := {now};
    drafts {draft}[] := {drafts}(specs, moment);
    one {draft} := drafts[1];
    ids bigint[];
    uncontested bigint[];
begin
    if cardinality(specs) = 1 and num_nonnulls(one.flow, one.key, (specs[1]).idempotency_key) = 0 then
        -- Where only the arguments vary, this costs a third less.
        with inserted as (
            insert into {job} (
                rank, run_at, created_at, state, queue, task, tenant, args, blocked_on, expires_at,
                timeout, retention, retry, dead_letter, parent_id, meta
            )
            select
                one.rank, one.run_at, moment, one.state, one.queue, one.task, one.tenant, unnest(all_args),
                one.blocked_on, one.expires_at, one.timeout, one.retention, one.retry, one.dead_letter,
                one.parent_id, one.meta
            returning id
        )
        select array_agg(id) into ids from inserted;
    else
        ids := array(select nextval('{job_id}') from generate_series(1, cardinality(picks)));
        uncontested := case when exists (select from unnest(specs) where coalesce(key, idempotency_key) is not null)
            then {take_keys}(specs, picks, ids) else ids
        end;
        perform {insert_jobs}(drafts, picks, all_args, uncontested);
        if array_position(uncontested, null) is not null then
            for n in 1 .. cardinality(ids) loop
                continue when uncontested[n] is not null;
                ids[n] := {put_contested}(specs[picks[n]], drafts[picks[n]], all_args[n], ids[n]);
            end loop;
            -- Rows that were inserted only to be locked, which no job's ending would clear.
            delete from {job_key} where ctid = any(array(
                select unused.ctid from unnest(specs) s, lateral (
                    select ctid from {job_key}
                    where key = s.key and tenant = coalesce(s.tenant, '') and job_id is null offset 0
                ) unused
            ));
        end if;
    end if;
    if wake then
        wake := {ring}('work');
    end if;
    return ids;
end $$;

create or replace function {put}(s {spec}, new_args text, wake boolean, out id bigint, out created boolean)
language plpgsql as $$
begin
    id := ({put_all}(array[s], '{1}', array[new_args], wake))[1];
    created := id > 0;
    id := abs(id);
end $$;

create or replace function {put_many}(specs_json text, picks text, all_args text, wake boolean) returns text
language plpgsql as $$
begin
    return array_to_json({put_all}(
        array(select s from json_populate_recordset(null::{spec}, specs_json::json) s),
        picks::integer[], string_to_array(all_args, chr(30)), wake
    ));
end $$;

-- A refused append gives null if it was too large, as released producers expect, and '' if it would drop items.
create or replace function {put_appending}(specs_json text, picks text, all_args text, wake boolean) returns text
language plpgsql as $$
begin
    return {put_many}(specs_json, picks, all_args, wake);
exception when invalid_parameter_value then
    return case when sqlerrm like '%would drop%' then '' end;
end $$;
