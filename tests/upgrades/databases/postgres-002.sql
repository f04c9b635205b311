-- Written by `python -m tests.upgrades`. Once its version is released, it must never change.
-- Migration 1
begin;

set local standard_conforming_strings = on;
set local citus.enable_schema_based_sharding = off;
set local citus.use_citus_managed_tables = off;
-- A job lives in `job` until it ends, and then in `history`. Claims read only `job`.
-- A job with limits, a group or labels belongs to a `lane`, which is served or passed over whole.
-- Whoever changes something that others may wait for appends a `hint`; any worker acts on it.
-- Times are seconds since 1970. JSON is kept as text, so that it comes back as it was written.
-- `rank` is the priority negated, so that one ascending index gives the order of claims.
-- There are no foreign keys: they would share-lock the hottest rows.

do $$ begin
    -- "if not exists" would demand the right to create schemas even where this one is provided.
    if to_regnamespace('"oarlock"') is null then create schema "oarlock"; end if;
end $$;

create table "oarlock".migration (
    version integer primary key,
    oldest_reader integer not null,
    applied_at timestamptz not null default pg_catalog.now()
);
insert into "oarlock".migration (version, oldest_reader) values (1, 1);

-- The one clock. Tests replace it.
create function "oarlock".now() returns double precision language sql stable
as $$ select pg_catalog.date_part('epoch', pg_catalog.statement_timestamp()) $$;

create sequence "oarlock".job_id;

create table "oarlock".job (
    id bigint primary key default nextval('"oarlock".job_id'),
    rank bigint not null,
    run_at double precision not null,
    created_at double precision not null,
    claim integer not null default 0,
    attempts integer not null default 0,
    crashes integer not null default 0,
    lone_crashes smallint not null default 0,
    cancelling boolean not null default false,
    suspended boolean not null default false,
    lease bigint,
    started_at double precision,
    state text collate "C" not null,
    queue text collate "C" not null,
    task text collate "C" not null,
    tenant text collate "C" not null,
    args text not null,
    blocked_on text,
    expires_at double precision,
    timeout double precision,
    retention double precision,
    retry text,
    dead_letter text,
    key text collate "C",
    lane text collate "C",
    flow text,
    parent_id bigint,
    meta text,
    last_error text
) with (
    autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 10000,
    autovacuum_vacuum_cost_delay = 1, autovacuum_vacuum_cost_limit = 2000,
    -- Truncation takes an exclusive lock, and skipping index clean-up leaves claims to step over the dead.
    vacuum_truncate = false, vacuum_index_cleanup = on
);
create index job_ready on "oarlock".job (queue, task, rank, run_at, id) where state = 'ready' and lane is null;
create index job_in_lane on "oarlock".job (lane, rank, run_at, id) where state = 'ready' and lane is not null;
create index job_scheduled on "oarlock".job (run_at) where state = 'scheduled';
create index job_blocked on "oarlock".job (queue) where state = 'blocked';
create index job_running on "oarlock".job (lease) where state = 'running';
create index job_cancelling on "oarlock".job (lease) where cancelling;
create index job_expiring on "oarlock".job (expires_at) where expires_at is not null and lease is null;
create index job_by_key on "oarlock".job (key, tenant) where key is not null;
create index job_by_parent on "oarlock".job (parent_id, id) where parent_id is not null;
create index job_by_tenant on "oarlock".job (tenant, id) where tenant <> '';

create table "oarlock".history (
    id bigint primary key,
    rank bigint not null,
    run_at double precision not null,
    created_at double precision not null,
    finished_at double precision not null,
    claim integer not null,
    attempts integer not null,
    crashes integer not null,
    started_at double precision,
    delete_at double precision,
    state text collate "C" not null,
    queue text collate "C" not null,
    task text collate "C" not null,
    tenant text collate "C" not null,
    args text not null,
    result text,
    reason text,
    timeout double precision,
    retention double precision,
    retry text,
    dead_letter text,
    key text collate "C",
    lane text collate "C",
    flow text,
    parent_id bigint,
    meta text,
    last_error text
) with (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);
create index history_to_delete on "oarlock".history (delete_at) where delete_at is not null;
create index history_unsuccessful on "oarlock".history (state, id) where state <> 'completed';
create index history_by_key on "oarlock".history (key, tenant) where key is not null;
create index history_by_parent on "oarlock".history (parent_id, id) where parent_id is not null;
create index history_by_tenant on "oarlock".history (tenant, id) where tenant <> '';

create table "oarlock".job_error (
    job_id bigint not null,
    claim integer not null,
    attempt integer not null,
    at double precision not null,
    type text not null,
    message text not null,
    traceback text,
    primary key (job_id, claim)
);

create table "oarlock".job_progress (job_id bigint primary key, value text not null) with (fillfactor = 50);

-- Producers of one key take turns on its row here, and so never lock a running job.
create table "oarlock".job_key (
    tenant text collate "C" not null,
    kind text collate "C" not null,  -- key, throttle or idempotency
    key text collate "C" not null,
    job_id bigint,
    expires_at double precision,
    primary key (key, kind, tenant)
) with (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);
create index job_key_by_job on "oarlock".job_key (job_id) where kind <> 'key';

-- One row for each worker process, and for each lease taken over HTTP.
create table "oarlock".lease (
    id bigint generated always as identity primary key,
    kind text not null,  -- worker or remote
    period double precision not null,
    started_at double precision not null,
    renewed_at double precision not null,
    about text
) with (fillfactor = 50, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);

create table "oarlock".hint (
    id bigint generated always as identity primary key,
    at double precision not null,
    kind text not null,
    subject text not null
) with (
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000,
    vacuum_truncate = false, vacuum_index_cleanup = on
);
create index hint_due on "oarlock".hint (at);

create table "oarlock".queue (
    name text collate "C" primary key,
    priority integer,
    expires double precision,
    timeout double precision,
    retention double precision,
    retry text,
    dead_letter text
);

-- An empty tenant pauses the queue for everyone.
create table "oarlock".pause (
    queue text collate "C" not null,
    tenant text collate "C" not null,
    primary key (queue, tenant)
);

-- Written by workers only. `gate` is the limit that the lane waits for.
create table "oarlock".lane (
    id text collate "C" primary key,
    rank bigint not null,
    turn_at double precision not null,
    queue text collate "C" not null,
    task text collate "C" not null,
    tenant text collate "C" not null,
    group_name text collate "C" not null,
    labels text not null,
    gate text collate "C",
    flow text
) with (
    autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 2000,
    vacuum_truncate = false, vacuum_index_cleanup = on
);
create index lane_open on "oarlock".lane (queue, rank, group_name, turn_at, id) where gate is null;
create index lane_gated on "oarlock".lane (gate, rank, turn_at) where gate is not null;

-- A limit in use: the bounds last declared, those an operator set, and its recent starts.
create table "oarlock".limiter (
    id text collate "C" primary key,
    declared text,
    override text,
    starts text,
    -- Set only while that lane alone uses the limit, has no other, and no lane waits for it.
    lap_lane text collate "C",
    lap_concurrency integer
) with (fillfactor = 50, autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 2000);
create index limiter_in_lap on "oarlock".limiter (lap_lane) where lap_lane is not null;

-- The jobs of an ordered limit that have not completed.
create table "oarlock".line (
    limit_id text collate "C" not null,
    job_id bigint not null,
    primary key (limit_id, job_id)
) with (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 5000);

-- Every job, for Oarlock's own reads. With a join in it, a page of jobs could not follow the indexes.
create view "oarlock".any_job as
select
    j.id, j.task, j.queue, j.tenant,
    case when j.lane is not null and j.state = 'ready' and (select gate <> '' from "oarlock".lane where id = j.lane)
        then 'blocked' else j.state end as state,
    j.state as stored_state,
    case when j.lane is not null and j.state = 'ready'
        then (select 'limit:' || substr(gate, strpos(gate, chr(31)) + 1) from "oarlock".lane where id = j.lane and gate <> '')
        else j.blocked_on end collate "default" as blocked_on,
    cast(null as text) as reason, j.cancelling, j.args, cast(null as text) as result, j.rank, j.attempts,
    j.crashes, j.last_error, j.retry, j.timeout, j.key, j.flow, j.parent_id, j.lease, j.meta, j.created_at,
    j.run_at, j.expires_at, j.started_at, cast(null as double precision) as finished_at
from "oarlock".job j
union all
select
    id, task, queue, tenant, state, state, cast(null as text), reason, false, args, result, rank, attempts,
    crashes, last_error, retry, timeout, key, flow, parent_id, cast(null as bigint), meta, created_at,
    run_at, cast(null as double precision), started_at, finished_at
from "oarlock".history;

-- Every job, for users.
create view "oarlock".jobs as
select
    id, task, queue, state, cast(args as json) as args, attempts, to_timestamp(run_at) as run_at, last_error,
    cast(-rank as integer) as priority, nullif(tenant, '') as tenant, key, blocked_on, reason,
    cast(result as json) as result, parent_id, to_timestamp(created_at) as created_at,
    to_timestamp(started_at) as started_at, to_timestamp(finished_at) as finished_at
from "oarlock".any_job;

-- A limit's jobs are counted where they are: running, in the lanes that it has admitted jobs from.
-- So nothing has to be given back when a job stops, and no crash can leak a place.
create table "oarlock".limit_lane (
    limit_id text collate "C" not null,
    lane text collate "C" not null,
    primary key (limit_id, lane)
) with (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 2000);
create index limit_lane_by_lane on "oarlock".limit_lane (lane);

-- It tests the lease and not the state, so that the planner cannot take job_running for it.
create index job_running_in_lane on "oarlock".job (lane) where lease is not null and lane is not null;

-- When each topic was last rung, in microseconds. A sequence is shared at once and takes no row lock.
create sequence "oarlock".work_rung_at;
create sequence "oarlock".ended_rung_at;

-- NOTIFY serialises commits across the whole server, so a topic is rung at most every 2 ms.
-- Whoever is woken looks again shortly after, and finds what went unannounced.
create function "oarlock".ring(topic text) returns boolean language plpgsql as $$
declare
    moment bigint := date_part('epoch', clock_timestamp()) * 1000000;
    rung_at regclass;
begin
    if topic <> 'cancel' then
        rung_at := case topic when 'work' then '"oarlock".work_rung_at'::regclass else '"oarlock".ended_rung_at'::regclass end;
        if abs(moment - pg_sequence_last_value(rung_at)) < 2000 then
            return false;
        end if;
        perform setval(rung_at, moment);
    end if;
    perform pg_notify('oarlock', topic);
    return true;
end $$;

-- Enqueueing. The SQLite twin of these rules is the view `put` in its own first migration.

create type "oarlock".spec as (
    task text, queue text, tenant text, priority bigint,
    delay double precision, run_at double precision, expires double precision, expires_at double precision,
    timeout double precision, retention double precision, retry text, dead_letter text,
    key text, on_conflict text, key_while text, append text, max_bytes bigint, max_wait double precision,
    throttle double precision, idempotency_key text, flow text, line text,
    parent_id bigint, blocked_on text, meta text
);

-- The row that a spec stands for, with its queue's defaults applied.
create function "oarlock".draft(s "oarlock".spec) returns "oarlock".job language plpgsql stable as $$
declare
    q "oarlock".queue;
    j "oarlock".job;
begin
    j.queue := coalesce(s.queue, 'default');
    select * into q from "oarlock".queue where name = j.queue;
    j.task := s.task;
    j.tenant := coalesce(s.tenant, '');
    j.rank := -coalesce(s.priority, q.priority, 0);
    j.created_at := "oarlock".now();
    j.run_at := coalesce(s.run_at, j.created_at + coalesce(s.delay, 0));
    j.state := case
        when s.blocked_on is not null then 'blocked' when j.run_at > j.created_at then 'scheduled' else 'ready'
    end;
    j.blocked_on := s.blocked_on;
    j.expires_at := coalesce(s.expires_at, j.created_at + s.expires, greatest(j.run_at, j.created_at) + q.expires);
    j.timeout := coalesce(s.timeout, q.timeout);
    j.retention := coalesce(s.retention, q.retention);
    if s.throttle is not null then
        -- A throttled enqueue answers with this job, which must therefore outlast the period.
        j.retention := greatest(coalesce(j.retention, 604800), s.throttle);
    end if;
    j.retry := coalesce(s.retry, q.retry);
    j.dead_letter := nullif(coalesce(s.dead_letter, q.dead_letter), '');
    j.key := s.key;
    j.flow := s.flow;
    if s.flow is not null then
        j.lane := left(encode(sha256(convert_to(
            concat_ws(chr(31), j.queue, j.task, j.tenant, s.flow), 'utf8')), 'hex'), 32);
    end if;
    j.parent_id := s.parent_id;
    j.meta := s.meta;
    return j;
end $$;

-- `later`, with the list in its field `field` placed after that of `earlier`.
create function "oarlock".append_list(earlier text, later text, field text) returns text language sql immutable as $$
    -- json_each refuses an escaped NUL, so it passes through in disguise.
    with old as (
        select value from json_each(replace(earlier, '\u0000', '\uFfFe')::json)
        where key = field and json_typeof(value) = 'array'
    )
    select replace('{' || coalesce(string_agg(to_json(new.key)::text || ':' || case
        when new.key = field and json_typeof(new.value) = 'array' then (
            select '[' || coalesce(string_agg(item.value::text, ',' order by part.n, item.n), '') || ']'
            from (select 1, value from old union all select 2, new.value) part (n, list),
                json_array_elements(part.list) with ordinality item (value, n)
        )
        else new.value::text
    end, ',' order by new.n), '') || '}', '\uFfFe', '\u0000')
    from json_each(replace(later, '\u0000', '\uFfFe')::json) with ordinality new (key, value, n)
$$;

-- Every producer locks its keys in one order, so two batches cannot deadlock.
create function "oarlock".lock_keys(specs "oarlock".spec[]) returns void language plpgsql as $$
begin
    insert into "oarlock".job_key (key, kind, tenant)
    select distinct wanted.key collate "C", wanted.kind, coalesce(s.tenant, '') collate "C"
    from unnest(specs) s, lateral (values
        ('idempotency', s.idempotency_key),
        ('key', s.key),
        ('throttle', case when s.throttle is not null then s.key end)
    ) wanted (kind, key)
    where wanted.key is not null
    order by 1, 2, 3
    on conflict (key, kind, tenant) do update set job_id = null where false;
end $$;

-- Enqueues one job whose keys are locked.
create function "oarlock".put_keyed(s "oarlock".spec, new_args text, out put_id bigint, out created boolean)
language plpgsql set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off
set enable_hashjoin = off set enable_mergejoin = off set jit = off
set plan_cache_mode = force_generic_plan as $$
declare
    j "oarlock".job := "oarlock".draft(s);
    replaces boolean := coalesce(s.on_conflict, 'skip') <> 'skip';
    waiting "oarlock".job;
    underway_id bigint;
    waiting_id bigint;
begin
    created := false;
    select k.job_id into put_id
    from (values ('idempotency', s.idempotency_key), ('throttle', case when s.throttle > 0 then s.key end))
        wanted (kind, key),
        lateral (
            select job_id, expires_at from "oarlock".job_key
            where key = wanted.key and kind = wanted.kind and tenant = j.tenant offset 0
        ) k
    where coalesce(k.expires_at > j.created_at, true)
        and (exists (select from "oarlock".job where id = k.job_id offset 0)
            or exists (select from "oarlock".history where id = k.job_id offset 0))
    limit 1;

    if put_id is null then
        while s.key is not null loop
            select
                max(id) filter (where lease is not null or suspended),
                coalesce(
                    max(id) filter (where blocked_on = 'key'),
                    max(id) filter (where lease is null and not suspended))
            into underway_id, waiting_id
            from "oarlock".job where key = s.key and tenant = j.tenant and blocked_on is distinct from 'cancel';
            exit when waiting_id is null or not replaces;
            select * into waiting from "oarlock".job
            where id = waiting_id and lease is null and not suspended and not cancelling for update;
            exit when found;  -- else it has just been claimed or cancelled
        end loop;

        if waiting_id is not null and not replaces then
            put_id := waiting_id;
        elsif underway_id is not null and not replaces and s.key_while is distinct from 'waiting' then
            put_id := underway_id;
        else
            created := waiting_id is null;
            j.id := coalesce(waiting_id, nextval('"oarlock".job_id'));
            j.args := new_args;
            if not created then
                if s.on_conflict = 'preserve_run_at' and waiting.attempts = 0 then
                    j.run_at := waiting.run_at;
                end if;
                j.run_at := least(j.run_at, waiting.created_at + s.max_wait);
                j.state := case when j.run_at > j.created_at then 'scheduled' else 'ready' end;
                j.blocked_on := waiting.blocked_on;
                if waiting.claim > 0 then
                    -- What earlier attempts saved belongs to the old arguments.
                    delete from "oarlock".checkpoint where job_id = j.id;
                    delete from "oarlock".workflow_step where workflow_id = j.id;
                end if;
                if s.append is not null then
                    j.args := "oarlock".append_list(waiting.args, new_args, s.append);
                    if octet_length(j.args) > s.max_bytes then
                        perform "oarlock".require(false, format(
                            'with what is appended, args exceed the limit of %s bytes', s.max_bytes));
                    end if;
                end if;
            elsif underway_id is not null then
                j.blocked_on := 'key';
                insert into "oarlock".hint (at, kind, subject) values (j.created_at, 'key', j.tenant || chr(31) || j.key);
            end if;
            if j.blocked_on is not null then
                j.state := 'blocked';
            end if;

            insert into "oarlock".job (
                id, rank, run_at, created_at, state, queue, task, tenant, args, blocked_on, expires_at,
                timeout, retention, retry, dead_letter, key, lane, flow, parent_id, meta
            ) values (
                j.id, j.rank, j.run_at, j.created_at, j.state, j.queue, j.task, j.tenant, j.args, j.blocked_on,
                j.expires_at, j.timeout, j.retention, j.retry, j.dead_letter, j.key, j.lane, j.flow,
                j.parent_id, j.meta
            ) on conflict (id) do update set
                rank = j.rank, run_at = j.run_at, state = j.state, queue = j.queue, task = j.task, args = j.args,
                expires_at = j.expires_at, timeout = j.timeout, retention = j.retention, retry = j.retry,
                dead_letter = j.dead_letter, lane = j.lane, flow = j.flow, meta = j.meta,
                attempts = 0, crashes = 0, lone_crashes = 0, last_error = null;
            put_id := j.id;

            if waiting.flow is distinct from j.flow then
                with old as (
                    select concat_ws(chr(31), case when shared is null then nullif(j.tenant, '') end, name) as id
                    from json_to_recordset(waiting.flow::json -> 'limits') as (name text, ordered bool, shared bool)
                    where ordered
                ), departed as (
                    delete from "oarlock".line where limit_id = (select id from old) and job_id = j.id
                        and limit_id is distinct from s.line
                )
                insert into "oarlock".hint (at, kind, subject) select j.created_at, 'limit', id from old;
                insert into "oarlock".line select s.line, j.id where s.line is not null on conflict do nothing;
            end if;
            if j.lane is not null and j.state = 'ready' then
                insert into "oarlock".hint (at, kind, subject) values (j.created_at, 'lane', j.lane);
            end if;
            -- Written even where nothing reads it, so that a rival's older snapshot fails to serialise.
            update "oarlock".job_key set job_id = j.id where key = s.key and kind = 'key' and tenant = j.tenant;
            if s.throttle is not null then
                update "oarlock".job_key set job_id = j.id, expires_at = j.created_at + s.throttle
                where key = s.key and kind = 'throttle' and tenant = j.tenant;
            end if;
        end if;
    end if;

    if s.idempotency_key is not null then
        update "oarlock".job_key set job_id = put_id
        where key = s.idempotency_key and kind = 'idempotency' and tenant = j.tenant
            and job_id is distinct from put_id;
    end if;
    if s.key is not null and not created and underway_id is null and waiting_id is null then
        -- Locking the key may have left rows that no job's ending will clear.
        delete from "oarlock".job_key where key = s.key and tenant = j.tenant and job_id is null;
    end if;
end $$;

create function "oarlock".put(s "oarlock".spec, new_args text, wake boolean, out id bigint, out created boolean)
language plpgsql as $$
declare
    j "oarlock".job;
begin
    if s.key is not null or s.idempotency_key is not null then
        perform "oarlock".lock_keys(array[s]);
        select * into id, created from "oarlock".put_keyed(s, new_args);
    else
        j := "oarlock".draft(s);
        id := nextval('"oarlock".job_id');
        created := true;
        insert into "oarlock".job (
            id, rank, run_at, created_at, state, queue, task, tenant, args, blocked_on, expires_at,
            timeout, retention, retry, dead_letter, lane, flow, parent_id, meta
        ) values (
            id, j.rank, j.run_at, j.created_at, j.state, j.queue, j.task, j.tenant, new_args, j.blocked_on,
            j.expires_at, j.timeout, j.retention, j.retry, j.dead_letter, j.lane, j.flow, j.parent_id, j.meta
        );
        if s.line is not null then
            insert into "oarlock".line values (s.line, id);
        end if;
        if j.lane is not null and j.state = 'ready' then
            insert into "oarlock".hint (at, kind, subject) values (j.created_at, 'lane', j.lane);
        end if;
    end if;
    if wake then
        wake := "oarlock".ring('work');
    end if;
end $$;

-- Job n has the spec numbered picks[n]. Gives the ids as JSON, negated where no job was created.
create function "oarlock".put_many(specs_json text, picks text, all_args text, wake boolean) returns text
language plpgsql set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off
set enable_hashjoin = off set enable_mergejoin = off set jit = off
set plan_cache_mode = force_generic_plan as $$
declare
    specs "oarlock".spec[] := array(select s from json_populate_recordset(null::"oarlock".spec, specs_json::json) s);
    drafts "oarlock".job[];
    one "oarlock".job;
    ids bigint[] := '{}';
    item record;
    outcome record;
begin
    if exists (select from unnest(specs) s where s.key is not null or s.idempotency_key is not null) then
        perform "oarlock".lock_keys(specs);
        for item in select * from unnest(picks::integer[], string_to_array(all_args, chr(30))) u (pick, args) loop
            outcome := "oarlock".put_keyed(specs[item.pick], item.args);
            ids := ids || case when outcome.created then outcome.put_id else -outcome.put_id end;
        end loop;
    elsif cardinality(specs) = 1 and (specs[1]).flow is null then
        -- The common case, in which only the arguments vary, costs a third less this way.
        one := "oarlock".draft(specs[1]);
        with new as (
            insert into "oarlock".job (
                rank, run_at, created_at, state, queue, task, tenant, args, blocked_on, expires_at,
                timeout, retention, retry, dead_letter, parent_id, meta
            )
            select
                one.rank, one.run_at, one.created_at, one.state, one.queue, one.task, one.tenant,
                unnest(string_to_array(all_args, chr(30))), one.blocked_on, one.expires_at,
                one.timeout, one.retention, one.retry, one.dead_letter, one.parent_id, one.meta
            returning id
        )
        select array_agg(id) into ids from new;
    else
        drafts := array(select "oarlock".draft(s) from unnest(specs) s);
        with new as (
            insert into "oarlock".job (
                rank, run_at, created_at, state, queue, task, tenant, args, blocked_on, expires_at,
                timeout, retention, retry, dead_letter, lane, flow, parent_id, meta
            )
            select
                (j).rank, (j).run_at, (j).created_at, (j).state, (j).queue, (j).task, (j).tenant, args,
                (j).blocked_on, (j).expires_at, (j).timeout, (j).retention, (j).retry, (j).dead_letter,
                (j).lane, (j).flow, (j).parent_id, (j).meta
            from (
                select drafts[unnest(picks::integer[])] as j, unnest(string_to_array(all_args, chr(30))) as args
                offset 0
            ) u
            returning id
        )
        select array_agg(id) into ids from new;
        if exists (select from unnest(drafts) j where j.lane is not null) then
            insert into "oarlock".line
            select (specs[pick]).line, id from unnest(picks::integer[], ids) u (pick, id)
            where (specs[pick]).line is not null;
            insert into "oarlock".hint (at, kind, subject)
            select distinct j.created_at, 'lane', j.lane from unnest(drafts) j
            where j.lane is not null and j.state = 'ready';
        end if;
    end if;
    if wake then
        wake := "oarlock".ring('work');
    end if;
    return array_to_json(ids);
end $$;

-- Gives null if an append was refused. An error would abort the caller's transaction.
create function "oarlock".put_appending(specs_json text, picks text, all_args text, wake boolean) returns text
language plpgsql as $$
begin
    return "oarlock".put_many(specs_json, picks, all_args, wake);
exception when invalid_parameter_value then
    return null;
end $$;

-- The worker's hot path. The plans are pinned on the functions, which survives transaction pooling.

create type "oarlock".stream as (queue text, task text, rank bigint, run_at double precision, id bigint, open_ended boolean);

-- What there is to do. With `with_streams`, it finds the head of every stream of ready jobs: one
-- index descent each, however long the stream. A task's eighth priority stands for all below it.
create function "oarlock".survey(
    since double precision, with_streams boolean,
    out moment double precision, out next_due double precision, out next_hint double precision,
    out has_lanes boolean, out streams text
) language plpgsql stable set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off
set enable_hashjoin = off set enable_mergejoin = off set jit = off
set plan_cache_mode = force_generic_plan set extra_float_digits = 1 as $$
begin
    moment := "oarlock".now();
    streams := '[]';
    select
        (select run_at from "oarlock".job where state = 'scheduled' and run_at >= since order by run_at limit 1),
        (select at from "oarlock".hint where at >= since order by at limit 1),
        (select true from "oarlock".lane where gate is null order by queue limit 1) is not null
    into next_due, next_hint, has_lanes;
    if with_streams then
        with recursive head as (
            (
                select queue, task, rank, run_at, id, 1 as depth from "oarlock".job
                where state = 'ready' and lane is null order by queue, task, rank, run_at, id limit 1
            )
            union all
            select
                following.*,
                case when (following.queue, following.task) = (head.queue, head.task) then depth + 1 else 1 end
            from head, lateral (
                select queue, task, rank, run_at, id from "oarlock".job
                where state = 'ready' and lane is null and (queue, task, rank)
                    > (head.queue, head.task, case when head.depth < 8 then head.rank else 2147483648 end)
                order by queue, task, rank, run_at, id limit 1
            ) following
        )
        select coalesce(json_agg(h), '[]') into streams
        from (select queue, task, rank, run_at, id, depth = 8 as open_ended from head) h
        where not exists (select from "oarlock".pause where queue = h.queue and tenant = '' offset 0);
    end if;
end $$;

-- A claim's fields as the inside of a JSON array, without those that most jobs leave empty.
create function "oarlock".claim_header(j "oarlock".job, stream integer) returns text language sql stable as $$
    select concat_ws(
        ',', j.id, j.claim, j.attempts, j.rank, j.run_at, stream,
        case when j.tenant <> '' or j.crashes > 0 or j.retention = 0
            or num_nonnulls(j.timeout, j.expires_at, j.key, j.parent_id, j.meta) > 0
        then substr(left(json_build_array(
            j.tenant, j.timeout, j.expires_at, j.crashes,
            num_nonnulls(j.key, j.parent_id, nullif(j.retention = 0, false)) > 0, j.parent_id, j.meta
        )::text, -1), 2) end
    )
$$;

-- Keeps the reaper out until the claim commits.
create function "oarlock".hold_lease(lease_id bigint) returns void language plpgsql as $$
begin
    perform from "oarlock".lease where id = lease_id for key share;
    if not found then
        raise exception 'lease % has lapsed', lease_id using errcode = 'object_not_in_prerequisite_state';
    end if;
end $$;

-- Claims the first `wanted` jobs of the streams, each read from its given position. A header's
-- stream is the first one of the job's queue and task.
create function "oarlock".claim(
    lease_id bigint, streams_json text, wanted integer, inline_bytes integer,
    out moment double precision, out headers text, out arguments text, out tenants_paused boolean
) language plpgsql set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off
set enable_hashjoin = off set enable_mergejoin = off set jit = off
set plan_cache_mode = force_generic_plan set extra_float_digits = 1 as $$
declare
    streams "oarlock".stream[] := array(select s from json_populate_recordset(null::"oarlock".stream, streams_json::json) s);
    several integer := cardinality(streams);
    deepest integer := least(wanted, greatest(64, 2 * wanted / several));
    quotas integer[] := array[wanted];
    names text[];
    number integer;
    quota_left integer;
    short boolean := false;
    found_here tid[];
    taken tid[] := '{}';
    s "oarlock".stream;
begin
    moment := "oarlock".now();
    tenants_paused := false;
    if several > 1 then
        -- The streams are merged without locks, so that only the jobs that are taken get locked.
        with picked as materialized (
            select given.n
            from unnest(streams) with ordinality given (queue, task, rank, run_at, id, open_ended, n), lateral (
                select rank, run_at, id from "oarlock".job
                where state = 'ready' and lane is null and queue = given.queue and task = given.task
                    and (rank, run_at, id) >= (given.rank, given.run_at, given.id)
                    and rank <= case when given.open_ended then 2147483648 else given.rank end
                order by rank, run_at, id limit deepest
            ) j
            where not exists (select from "oarlock".pause where queue = given.queue and tenant = '' offset 0)
            order by j.rank, j.run_at, j.id limit wanted
        )
        select array(select (select count(*) from picked where n = nth) from generate_series(1, several) nth)
        into quotas;
    end if;
    names := array(select given.queue || chr(31) || given.task from unnest(streams) given);
    for turn in 0 .. 2 * several - 1 loop
        -- Jobs that an open transaction has locked were counted in the quotas. A second round, over
        -- the streams that met theirs, makes up for them.
        if turn = several then
            exit when several = 1 or not short;
            quotas := array(select case when quota < 0 then 0 else wanted end from unnest(quotas) quota);
        end if;
        number := turn % several + 1;
        s := streams[number];
        quota_left := least(quotas[number], wanted - cardinality(taken));
        continue when quota_left = 0;
        found_here := array(
            select ctid from "oarlock".job
            where state = 'ready' and lane is null and queue = s.queue and task = s.task
                and (rank, run_at, id) >= (s.rank, s.run_at, s.id)
                and rank <= case when s.open_ended then 2147483648 else s.rank end
                and (turn < several or ctid <> all(taken))
                and not exists (select from "oarlock".pause where queue = s.queue and tenant = '')
            order by rank, run_at, id limit quota_left for update skip locked
        );
        taken := taken || found_here;
        if cardinality(found_here) < quota_left then
            short := true;
            quotas[number] := -1;
        end if;
    end loop;
    if cardinality(taken) = 0 then
        return;
    end if;

    with claimed as (
        update "oarlock".job j
        set state = 'running', lease = lease_id, claim = claim + 1, attempts = attempts + 1, started_at = moment
        where ctid = any(taken)
        returning
            "oarlock".claim_header(
                j, case when several = 1 then 0 else array_position(names, queue || chr(31) || task) - 1 end
            ) as header,
            case when octet_length(args) <= inline_bytes then args else '' end as args
    )
    select '[[' || string_agg(header, '],[') || ']]', string_agg(args, chr(30)) into headers, arguments from claimed;
    perform "oarlock".hold_lease(lease_id);  -- last, so that an empty claim writes nothing
    tenants_paused := exists (select from "oarlock".pause where tenant <> '');
end $$;

-- One claim of a lap: up to `share` jobs from each of the next `breadth` lanes. It reads no lanes while
-- a group waits for its turn. `label_filter` holds pairs: a label, and whether a lane must have it.
create function "oarlock".claim_lap(
    lease_id bigint, queue_name text, lane_rank bigint, known_tasks text[], label_filter jsonb,
    after_turn double precision, after_id text, began double precision, breadth integer, share integer,
    patience double precision, inline_bytes integer,
    out moment double precision, out headers text, out arguments text, out tasks text,
    out lanes_read integer, out last_turn double precision, out last_id text, out set_aside text
) language plpgsql set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off
set enable_hashjoin = off set enable_mergejoin = off set jit = off
set plan_cache_mode = force_generic_plan set extra_float_digits = 1 as $$
declare
    paused text[] := array(select tenant from "oarlock".pause where queue = queue_name);
    listed text[];
    locked text[];
    sizes integer[];
begin
    moment := "oarlock".now();
    with open as not materialized (
        select id, turn_at, group_name from "oarlock".lane
        where gate is null and queue = queue_name and rank = lane_rank
            and (known_tasks is null or task = any(known_tasks)) and tenant <> all(paused) and '' <> all(paused)
            and (label_filter = '[]' or not exists (
                select from jsonb_array_elements(label_filter) pair
                where (strpos(labels, pair ->> 0) > 0) <> (pair -> 1)::boolean
            ))
    )
    select count(*), array_agg(id), (array_agg(turn_at))[count(*)] into lanes_read, listed, last_turn from (
        (
            select * from open where group_name = '' and (turn_at, id) > (after_turn, after_id) and turn_at <= began
            order by turn_at, id limit breadth
        )
        union all
        (
            select * from open where group_name = '' and (turn_at, id) <= (after_turn, after_id)
            order by turn_at, id limit breadth
        )
        limit breadth
    ) ahead
    where (select true from open where group_name > '' order by group_name limit 1) is null
        -- At a stricter level the count below would date from before the locks.
        and current_setting('transaction_isolation') = 'read committed';
    last_id := listed[lanes_read];
    -- Lanes of a lower priority get their turn only once these are closed.
    if (select true from "oarlock".lane where gate is null and queue = queue_name and rank > lane_rank order by rank limit 1) then
        patience := '-infinity';
    end if;

    select array_agg(lap_lane), array_agg(lap_concurrency) into locked, sizes
    from (select * from "oarlock".limiter where lap_lane = any(listed) for update skip locked) held;

    -- A statement of its own, so that it counts whatever the locks' last holders committed.
    with claimed as (
        update "oarlock".job j
        set state = 'running', lease = lease_id, claim = claim + 1, attempts = attempts + 1, started_at = moment
        where ctid = any(array(
            select head.ctid from unnest(locked, sizes) given (lane, size), lateral (
                select ctid from "oarlock".job where state = 'ready' and lane = given.lane and rank <= lane_rank
                order by rank, run_at, id
                limit greatest(0, least(
                    share, size - (select count(*) from "oarlock".job where lease is not null and lane = given.lane)
                ))
                for update skip locked
            ) head
        ))
        returning
            lane, task, "oarlock".claim_header(j, 0) as header,
            case when octet_length(args) <= inline_bytes then args else '' end as args
    )
    select
        '[[' || string_agg(header, '],[') || ']]', string_agg(args, chr(30)), string_agg(task, chr(30)), (
            select coalesce(json_agg(lane), '[]')
            from (select unnest(listed) except select lane from claimed) barren (lane)
            where case when lane in (select unnest(locked))
                then (
                    select true from "oarlock".job
                    where lease is not null and lane = barren.lane and started_at > moment - patience limit 1
                )
                else (select true from "oarlock".limiter where lap_lane = barren.lane limit 1)
            end is null
        )
    into headers, arguments, tasks, set_aside from claimed;
    if headers is not null then
        perform "oarlock".hold_lease(lease_id);
    end if;
end $$;

-- Moves jobs to the history. The two objects give, by id, each claim number other than 1, and each
-- result other than null or, if the jobs did not complete, each last error.
create function "oarlock".archive(
    ids bigint[], claims jsonb, bodies jsonb, final_state text, why text, plain_only boolean, wake boolean
) returns text language plpgsql set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off
set enable_hashjoin = off set enable_mergejoin = off set jit = off
set plan_cache_mode = force_generic_plan as $$
declare
    moment double precision := "oarlock".now();
    completed boolean := final_state = 'completed';
    all_first boolean := claims = '{}';
    moved text;
    lanes text[];
    usual_wait text := current_setting('lock_timeout');
begin
    bodies := nullif(bodies, '{}');
    if plain_only then
        -- These jobs are not locked first, which would cost each a write. So one that is locked fails the batch.
        perform set_config('lock_timeout', '50ms', true);
    end if;
    with gone as (
        delete from "oarlock".job
        where id = any(ids)
            and claim = case when all_first then 1 else coalesce((claims ->> id::text)::integer, 1) end
            and case when plain_only then
                lease is not null and not cancelling and retention is distinct from 0
                    and key is null and parent_id is null
                    and (flow is null or flow not like '%"ordered":%' and flow not like '{"workflow":%')
            else true end
        returning
            id, rank, run_at, created_at, claim, attempts, crashes, started_at, queue, task, tenant, args,
            timeout, retention, retry, dead_letter, key, lane, flow, parent_id, meta, last_error
    ), kept as (
        insert into "oarlock".history (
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
        returning id, lane
    )
    select coalesce(array_agg(id), '{}'), array_agg(lane) filter (where lane is not null) into moved, lanes from kept;
    perform set_config('lock_timeout', usual_wait, true);
    if plain_only and lanes is not null then
        -- Nothing waits for a limit that is in a lap, and its lock keeps that true until this commits.
        insert into "oarlock".hint (at, kind, subject)
        select moment, 'limit', string_agg(limit_id, chr(30)) from "oarlock".limit_lane
        where lane = any(array(
            select unnest(lanes)
            except select * from (select lap_lane from "oarlock".limiter where lap_lane = any(lanes) for update skip locked) held
        ))
        having count(*) > 0;
        if wake then
            perform "oarlock".ring('work');
        end if;
    end if;
    if wake then
        wake := "oarlock".ring('ended');
    end if;
    return moved;
end $$;

-- The public SQL functions. They check what Python checks, so that no stored job can trouble a worker.

create function "oarlock".require(holds boolean, complaint text) returns void language plpgsql as $$
begin
    if not holds then
        raise exception 'oarlock: %', complaint using errcode = 'invalid_parameter_value';
    end if;
end $$;

create function "oarlock".checked_name(option text, value text, max_bytes integer default 255) returns text
language plpgsql as $$
begin
    if btrim(value) = '' or octet_length(value) > max_bytes or value ~ '[\x01-\x1f\x7f-\x9f]' then
        perform "oarlock".require(false, format(
            '%s must be 1 to %s bytes, not blank and free of control characters', option, max_bytes));
    end if;
    return value;
end $$;

create function "oarlock".checked_number(
    option text, value double precision, least_value double precision, most_value double precision default 3153600000
) returns double precision language plpgsql as $$
begin
    if value not between least_value and most_value then
        perform "oarlock".require(false, format('%s must be from %s to %s', option, least_value, most_value));
    end if;
    return value;
end $$;

create function "oarlock".require_fields(option text, value json, known text[]) returns void language plpgsql as $$
begin
    perform "oarlock".require(json_typeof(value) = 'object', option || ' must be a JSON object');
    perform "oarlock".require(field = any(known), format('%s has an unknown field %L', option, field))
    from json_object_keys(value) field;
end $$;

create function "oarlock".checked_retry(retry json) returns text language plpgsql strict as $$
declare
    r record;
begin
    perform "oarlock".require_fields('retry', retry, array['attempts', 'delay', 'backoff', 'factor', 'max_delay', 'jitter']);
    select * into r from json_to_record(retry) as (
        attempts integer, delay double precision, backoff text,
        factor double precision, max_delay double precision, jitter double precision);
    perform
        "oarlock".checked_number('retry attempts', r.attempts, 1), "oarlock".checked_number('retry delay', r.delay, 0),
        "oarlock".checked_number('retry factor', r.factor, 1, 1000), "oarlock".checked_number('retry max_delay', r.max_delay, 0),
        "oarlock".checked_number('retry jitter', r.jitter, 0, 1),
        "oarlock".require(r.backoff in ('exponential', 'linear', 'fixed'), 'retry backoff must be exponential, linear or fixed');
    return json_strip_nulls(to_json(r));
end $$;

create function "oarlock".checked_limits(limits json) returns json language plpgsql strict as $$
declare
    checked json;
begin
    perform "oarlock".require(json_typeof(limits) = 'array', 'limits must be a JSON array');
    perform "oarlock".require_fields('a limit', value, array['name', 'concurrency', 'rate', 'per', 'ordered', 'shared'])
    from json_array_elements(limits);
    with given as (
        select
            "oarlock".checked_name('a limit''s name', coalesce(name, '')) as name,
            "oarlock".checked_number('a limit''s concurrency', concurrency, 1)::integer as concurrency,
            "oarlock".checked_number('a limit''s rate', rate, 1)::integer as rate,
            "oarlock".checked_number('a limit''s per', coalesce(per, sign(rate)), 0.000001) as per,
            nullif(ordered, false) as ordered, nullif(shared, false) as shared
        from json_to_recordset(limits) as (
            name text, concurrency integer, rate integer, per double precision, ordered boolean, shared boolean)
    )
    select json_agg(given order by name collate "C") into checked from given;
    perform
        "oarlock".require(count(*) <= 16, 'a job can have at most 16 limits'),
        "oarlock".require(count(*) = count(distinct name), 'two limits have the same name'),
        "oarlock".require(count(ordered) <= 1, 'a job can have only one ordered limit'),
        "oarlock".require(bool_and(num_nonnulls(concurrency, rate, ordered) > 0), 'a limit needs concurrency, rate or ordered'),
        "oarlock".require(bool_and(per is null or rate is not null), 'a limit has per but no rate'),
        "oarlock".require(bool_and(ordered is null or coalesce(concurrency, 1) = 1), 'an ordered limit runs one job at a time')
    from json_to_recordset(checked) as (name text, concurrency integer, rate integer, per real, ordered boolean);
    return checked;
end $$;

create function "oarlock".max_bytes() returns bigint language sql stable
as $$ select coalesce(nullif(current_setting('oarlock.max_payload_bytes', true), ''), '1048576')::bigint $$;

create function "oarlock".checked_args(args text) returns text language plpgsql as $$
declare
    max_bytes bigint := "oarlock".max_bytes();
begin
    args := coalesce(args, '{}');
    if octet_length(args) > max_bytes then
        perform "oarlock".require(false, format('args exceed the limit of %s bytes', max_bytes));
    elsif json_typeof(args::json) <> 'object' then
        perform "oarlock".require(false, 'args must be a JSON object');
    end if;
    return args;
end $$;

create function "oarlock".checked_spec(
    task text, queue text, priority integer, delay double precision, run_at timestamptz, retry json,
    timeout double precision, expires double precision, key text, on_conflict text, key_while text, append text,
    debounce double precision, max_wait double precision, throttle double precision, idempotency_key text,
    limits json, "group" text, weight integer, tenant text, labels text[], dead_letter text,
    retention double precision
) returns "oarlock".spec language plpgsql as $$
declare
    s "oarlock".spec;
    replaces boolean := debounce is not null or coalesce(on_conflict, 'skip') <> 'skip';
begin
    perform
        "oarlock".require(on_conflict in ('skip', 'replace', 'preserve_run_at'),
            'on_conflict must be skip, replace or preserve_run_at'),
        "oarlock".require(key_while in ('unfinished', 'waiting'), 'key_while must be unfinished or waiting'),
        "oarlock".require(key is not null or num_nonnulls(on_conflict, key_while, append, debounce, throttle) = 0,
            'on_conflict, key_while, append, debounce and throttle have no meaning without key'),
        "oarlock".require(num_nonnulls(delay, run_at, debounce) <= 1, 'delay, run_at and debounce cannot be combined'),
        "oarlock".require(debounce is null or num_nonnulls(throttle, on_conflict) = 0,
            'debounce cannot be combined with throttle or on_conflict'),
        "oarlock".require(max_wait is null or coalesce(max_wait >= debounce, false), 'max_wait needs a shorter debounce'),
        "oarlock".require(append is null or replaces, 'append needs debounce, replace or preserve_run_at'),
        "oarlock".require(key_while is null or not replaces, 'key_while applies only to on_conflict skip'),
        "oarlock".require(weight is null or "group" is not null, 'weight has no meaning without group'),
        "oarlock".require(dead_letter <> coalesce(queue, 'default'), 'dead_letter cannot be the job''s own queue'),
        "oarlock".require(expires > coalesce(delay, debounce), 'the job expires before it is due'),
        "oarlock".require(cardinality(labels) <= 32, 'a job can have at most 32 labels');

    s.task := "oarlock".checked_name('task', coalesce(task, ''));
    s.queue := "oarlock".checked_name('queue', queue);
    s.tenant := "oarlock".checked_name('tenant', tenant);
    s.priority := priority;
    s.delay := coalesce("oarlock".checked_number('delay', delay, 0), "oarlock".checked_number('debounce', debounce, 0.000001));
    s.run_at := "oarlock".checked_number('run_at, in seconds since 1970,', date_part('epoch', run_at), 0, 253370764799);
    s.retry := "oarlock".checked_retry(retry);
    s.timeout := "oarlock".checked_number('timeout', timeout, 0.000001);
    s.expires := "oarlock".checked_number('expires', expires, 0.000001);
    s.retention := "oarlock".checked_number('retention', retention, 0);
    s.dead_letter := "oarlock".checked_name('dead_letter', dead_letter);
    s.key := "oarlock".checked_name('key', key, 1024);
    s.on_conflict := case when debounce is null then on_conflict else 'replace' end;
    s.key_while := key_while;
    s.append := "oarlock".checked_name('append', append);
    s.max_bytes := "oarlock".max_bytes();
    s.max_wait := "oarlock".checked_number('max_wait', max_wait, 0.000001);
    s.throttle := "oarlock".checked_number('throttle', throttle, 0.000001);
    s.idempotency_key := "oarlock".checked_name('idempotency_key', idempotency_key, 1024);
    if num_nonnulls(limits::text, "group", labels) > 0 then
        limits := "oarlock".checked_limits(limits);
        s.flow := nullif(json_strip_nulls(json_build_object(
            'limits', limits,
            'group', "oarlock".checked_name('group', "group"),
            'weight', nullif("oarlock".checked_number('weight', weight, 1, 1000), 1),
            'labels', (
                select json_agg(distinct "oarlock".checked_name('a label', coalesce(label, '')) collate "C")
                from unnest(labels) label)
        ))::text, '{}');
        select concat_ws(chr(31), case when l.shared is null then s.tenant end, l.name) into s.line
        from json_to_recordset(limits) as l (name text, ordered boolean, shared boolean) where l.ordered;
    end if;
    return s;
end $$;

create function "oarlock".wakes() returns boolean language sql stable
as $$ select current_setting('oarlock.notify', true) is distinct from 'off' $$;

-- `args` may be json, jsonb or text. Durations are seconds.
create function "oarlock".enqueue(
    task text,
    args anycompatible default '{}'::text,
    queue text default null,
    priority integer default null,
    delay double precision default null,
    run_at timestamptz default null,
    retry json default null,
    timeout double precision default null,
    expires double precision default null,
    key text default null,
    on_conflict text default null,
    key_while text default null,
    append text default null,
    debounce double precision default null,
    max_wait double precision default null,
    throttle double precision default null,
    idempotency_key text default null,
    limits json default null,
    "group" text default null,
    weight integer default null,
    tenant text default null,
    labels text[] default null,
    dead_letter text default null,
    retention double precision default null
) returns bigint language plpgsql as $$
begin
    return ("oarlock".put(
        "oarlock".checked_spec(
            task, queue, priority, delay, run_at, retry, timeout, expires, key, on_conflict, key_while, append,
            debounce, max_wait, throttle, idempotency_key, limits, "group", weight, tenant, labels, dead_letter,
            retention),
        "oarlock".checked_args(args::text), "oarlock".wakes()
    )).id;
end $$;

create function "oarlock".spec_from_json(options json) returns "oarlock".spec language plpgsql as $$
begin
    perform "oarlock".require_fields('a job', options, array[
        'task', 'queue', 'priority', 'delay', 'run_at', 'retry', 'timeout', 'expires', 'key', 'on_conflict',
        'key_while', 'append', 'debounce', 'max_wait', 'throttle', 'idempotency_key', 'limits', 'group', 'weight',
        'tenant', 'labels', 'dead_letter', 'retention']);
    return "oarlock".checked_spec(
        task, queue, priority, delay, run_at, retry, timeout, expires, key, on_conflict, key_while, append,
        debounce, max_wait, throttle, idempotency_key, limits, "group", weight, tenant, labels, dead_letter, retention)
    from json_to_record(options) as (
        task text, queue text, priority integer, delay double precision, run_at timestamptz, retry json,
        timeout double precision, expires double precision, key text, on_conflict text, key_while text, append text,
        debounce double precision, max_wait double precision, throttle double precision, idempotency_key text,
        limits json, "group" text, weight integer, tenant text, labels text[], dead_letter text,
        retention double precision);
end $$;

-- Job n has options[n] and args[n]. Options that many jobs share are checked once.
create function "oarlock".enqueue_all(options text[], args text[]) returns table (id bigint, created boolean)
language plpgsql as $$
declare
    specs text;
    picks text;
begin
    if cardinality(options) = 0 then
        return;
    end if;
    select json_agg("oarlock".spec_from_json(given::json) order by given) into specs
    from (select distinct given collate "C" as given from unnest(options) given) kinds;
    select array_agg(pick order by n) into picks
    from (
        select n, dense_rank() over (order by given collate "C") as pick from unnest(options) with ordinality u (given, n)
    ) jobs;
    return query
    select abs(signed::bigint), signed::bigint > 0 from json_array_elements_text("oarlock".put_many(
        specs, picks, array_to_string(array(select "oarlock".checked_args(each) from unnest(args) each), chr(30)), "oarlock".wakes()
    )::json) signed;
end $$;

-- `jobs` is a JSON array of objects, each with the named parameters of `enqueue`. Answers in their order.
create function "oarlock".enqueue_many(jobs anycompatible) returns table (id bigint, created boolean)
language plpgsql as $$
declare
    -- Aggregating no rows gives null. json_each refuses an escaped NUL, so it passes through in disguise.
    given json := replace(coalesce(jobs::text, '[]'), '\u0000', '\uFfFe');
    options text[];
    args text[];
begin
    perform "oarlock".require(json_typeof(given) = 'array', 'jobs must be a JSON array');
    select
        coalesce(array_agg(replace(fields.options, '\uFfFe', '\u0000') order by n), '{}'),
        array_agg(replace(fields.args, '\uFfFe', '\u0000') order by n)
    into options, args
    from json_array_elements(given) with ordinality u (job, n), lateral (
        select
            coalesce(json_object_agg(key, value) filter (where key <> 'args')::text, '{}') as options,
            nullif(min(value::text) filter (where key = 'args'), 'null') as args
        from json_each(case json_typeof(job) when 'object' then job else '{}' end)
    ) fields;
    return query select * from "oarlock".enqueue_all(options, args);
end $$;

-- `options` is a JSON object of the named parameters of `enqueue`.
create table "oarlock".subscription (
    event text collate "C" not null,
    task text collate "C" not null,
    options text not null,
    primary key (event, task)
);

create function "oarlock".subscribe(event text, task text, options json default '{}') returns void
language plpgsql as $$
begin
    perform "oarlock".require(json_typeof(options) = 'object', 'options must be a JSON object');
    perform "oarlock".require(not options::jsonb ?| array['task', 'run_at'], 'a subscription takes neither task nor run_at');
    perform "oarlock".spec_from_json((options::jsonb || jsonb_build_object('task', task))::json);
    insert into "oarlock".subscription values ("oarlock".checked_name('event', coalesce(event, '')), task, options)
    on conflict on constraint subscription_pkey do update set options = excluded.options;
end $$;

create function "oarlock".unsubscribe(event text, task text) returns boolean language plpgsql as $$
begin
    delete from "oarlock".subscription s where s.event = unsubscribe.event and s.task = unsubscribe.task;
    return found;
end $$;

create function "oarlock".publish(event text, args anycompatible default '{}'::text, tenant text default null)
returns table (id bigint, created boolean) language plpgsql as $$
declare
    stored text := "oarlock".checked_args(args::text);
    all_options text[] := array(
        select s.options::jsonb || jsonb_strip_nulls(jsonb_build_object('task', s.task, 'tenant', publish.tenant))
        from "oarlock".subscription s where s.event = publish.event order by s.task);
begin
    perform "oarlock".checked_name('event', coalesce(event, ''));
    return query select * from "oarlock".enqueue_all(all_options, array_fill(stored, array[cardinality(all_options)]));
end $$;

-- Marks the job of that id, or those of that key, and gives how many. A marked job does not start, and
-- if it was waiting it no longer holds its key. A worker then ends it, by the path that ends every job.
create function "oarlock".cancel(id bigint default null, key text default null, tenant text default null) returns integer
language plpgsql set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off
set enable_hashjoin = off set enable_mergejoin = off set jit = off
set plan_cache_mode = force_generic_plan as $$
declare
    marked integer;
begin
    perform "oarlock".require(num_nonnulls(id, key) = 1, 'cancel takes either an id or a key');
    with job as (
        update "oarlock".job j set
            cancelling = true, expires_at = null,
            state = case when lease is null then 'blocked' else state end,
            blocked_on = case when lease is null then 'cancel' end
        where j.id = any(array(
            select cancel.id union all
            select k.id from "oarlock".job k where k.key = cancel.key and k.tenant = coalesce(cancel.tenant, '')
        )) and j.tenant = coalesce(cancel.tenant, j.tenant)
        returning j.id
    )
    insert into "oarlock".hint (at, kind, subject) select "oarlock".now(), 'cancel', job.id from job;
    get diagnostics marked = row_count;
    if marked > 0 and "oarlock".wakes() then
        perform "oarlock".ring('work');
    end if;
    return marked;
end $$;

-- A schedule's row is locked while its jobs are filed, and `due_at` moves on in the same transaction.
create table "oarlock".schedule (
    id bigint generated always as identity primary key,
    created_at double precision not null,
    -- The first occurrence not yet dealt with, and when to look at it. Paused, it has no `wake_at`.
    due_at double precision,
    wake_at double precision,
    -- Occurrences up to this time were missed, whoever was running.
    missed_until double precision not null,
    last_due_at double precision,
    last_filed_at double precision,
    last_job_id bigint,
    skipped bigint not null,
    -- For one that code declares: when a worker last did, which version, and the versions it replaced.
    declared_at double precision,
    paused boolean not null,
    fingerprint text,
    replaced text not null,
    error text,
    tenant text collate "C" not null,
    name text collate "C" not null,
    rule text not null,
    tz text not null,
    policy text not null,
    spec text not null,
    args text not null,
    unique (name, tenant)
) with (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);
create index schedule_waking on "oarlock".schedule (wake_at) where wake_at is not null;
create index schedule_by_tenant on "oarlock".schedule (tenant, id) where tenant <> '';

-- A caller's open transaction may hold a key for long, and must not hold up other schedules.
create function "oarlock".try_lock_keys(specs text) returns boolean language plpgsql set lock_timeout = '2ms' as $$
begin
    perform "oarlock".lock_keys(array(select s from json_populate_recordset(null::"oarlock".spec, specs::json) s));
    return true;
exception when lock_not_available then
    return false;
end $$;

-- A declared workflow is a job that no worker claims: it is blocked while its children, the steps, run.
create index job_workflows on "oarlock".job (id) where task = 'oarlock.workflow';
create index history_workflows on "oarlock".history (id) where task = 'oarlock.workflow';

-- The steps that are no longer pending, written under the lock on the workflow's job.
-- A step's jobs are the workflow's children with ids from `first_job` to `last_job`.
create table "oarlock".workflow_step (
    workflow_id bigint not null,
    first_job bigint,
    last_job bigint,
    started_at double precision,
    finished_at double precision,
    jobs integer not null,
    halts boolean not null,
    name text collate "C" not null,
    state text not null,
    error text,
    result text,
    shared_context text,
    primary key (workflow_id, name)
);

-- What a durable task has done so far. `kind` is step, spawn, sleep, or wait_for and what became of it.
create table "oarlock".checkpoint (
    job_id bigint not null,
    name text collate "C" not null,
    kind text not null,
    value text not null,
    primary key (job_id, name)
);

-- Signals that have not been consumed.
create table "oarlock".signal (
    job_id bigint not null,
    id bigint generated always as identity,
    at double precision not null,
    name text collate "C" not null,
    value text not null,
    primary key (job_id, name, id)
);

-- The unfinished jobs that a suspended job gathers.
create table "oarlock".awaited (job_id bigint not null, awaited_id bigint not null, primary key (job_id, awaited_id));

-- Saves a checkpoint in one round trip, if the attempt still holds its job.
create function "oarlock".save_checkpoint(
    of_job bigint, of_claim integer, new_name text, new_kind text, new_value text
) returns boolean language plpgsql set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off
set enable_hashjoin = off set enable_mergejoin = off set jit = off
set plan_cache_mode = force_generic_plan as $$
begin
    perform from "oarlock".job where id = of_job and claim = of_claim and lease is not null and not cancelling for update;
    if not found then
        return false;
    end if;
    insert into "oarlock".checkpoint (job_id, name, kind, value) values (of_job, new_name, new_kind, new_value)
    on conflict (job_id, name) do update set kind = new_kind, value = new_value;
    return true;
end $$;

-- The key that signs lease tokens. It is kept here so that every server accepts every other's.
create table "oarlock".server_secret (name text collate "C" primary key, value text not null);

-- What was brought in from elsewhere, written in the transaction that brought it. A row outlives its
-- job, so that a repeated import brings nothing twice. `version` changes when the original does.
create table "oarlock".imported (
    origin text collate "C" not null,
    name text collate "C" not null,
    version text not null,
    job_id bigint,
    primary key (origin, name)
);

-- What became of jobs in the `span` seconds from `at`. An empty tenant stands for all of them.
create table "oarlock".rollup (
    span integer not null,
    tenant text collate "C" not null,
    at bigint not null,
    queue text collate "C" not null,
    completed bigint not null,
    failed bigint not null,
    cancelled bigint not null,
    retried bigint not null,
    timed bigint not null,
    delay_sum double precision not null,
    delay_max double precision not null,
    duration_sum double precision not null,
    duration_max double precision not null,
    primary key (span, tenant, at, queue)
) with (fillfactor = 70, autovacuum_vacuum_scale_factor = 0.05, autovacuum_vacuum_threshold = 1000);
create index rollup_by_age on "oarlock".rollup (span, at);

-- Counters that only grow, for Prometheus.
create table "oarlock".total (
    queue text collate "C" not null,
    measure text collate "C" not null,
    value double precision not null,
    changed_at double precision not null,
    primary key (queue, measure)
) with (fillfactor = 50, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);

-- Counts on their way to both. A transaction that ends jobs appends here, and so waits for no shared row.
create table "oarlock".tally (
    id bigint generated always as identity primary key,
    at double precision not null,
    counts text not null
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false);

-- What workers have declared, for readers that do not have the tasks' code.
create table "oarlock".secret_argument (
    task text collate "C" not null,
    name text collate "C" not null,
    primary key (task, name)
);

-- Unfinished jobs that have had an error, and copies in dead-letter queues. No other job enters it.
create index job_troubled on "oarlock".job (id) where last_error is not null or substr(meta, 1, 17) = '{"dead_letter_of"';

commit;

-- Migration 2
begin;

set local standard_conforming_strings = on;
set local citus.enable_schema_based_sharding = off;
set local citus.use_citus_managed_tables = off;
-- `oldest_reader` stays 1, so that producers of the first release can start and enqueue during an upgrade.
insert into "oarlock".migration (version, oldest_reader) values (2, 1);

-- store/postgres/schema.sql shows the tables as these changes leave them, and explains each.
-- No row of `job`, `lane` or `line` is rewritten, so a large backlog does not make producers wait.

-- All at once and `job` first: a reader that held `job` while it waited for `lane` would make every try fail.
lock table "oarlock".job, "oarlock".history, "oarlock".lane, "oarlock".limiter, "oarlock".limit_lane, "oarlock".line, "oarlock".lease, "oarlock".pause;

alter table "oarlock".job add append text, add handed_back boolean;
drop index "oarlock".job_running_in_lane;

-- The defaults turn each lane's row into a marker that covers all of the lane's jobs.
alter table "oarlock".lane
    drop constraint lane_pkey, drop labels,
    add run_at double precision not null default 0, add job_id bigint not null default 0,
    add opened_at double precision not null default 0, add merged_at double precision not null default 0,
    replica identity full;
drop index "oarlock".lane_open, "oarlock".lane_gated;
create index lane_gated on "oarlock".lane (gate, rank, turn_at, job_id) where gate is not null;
create index lane_by_id on "oarlock".lane (id, opened_at);
create index lane_by_task on "oarlock".lane (queue, task, rank, opened_at) where gate is null;
create index lane_by_group on "oarlock".lane (queue, rank, group_name, opened_at desc) where gate is null;
-- Opens the lanes that version 1 had set aside for a moment.
insert into "oarlock".hint (at, kind, subject) select "oarlock".now(), 'limit', '' where exists (select from "oarlock".lane where gate = '');

-- Any limit may have closed lanes behind it, hence the defaults of `waiting_rank` and `waiting_turn`.
alter table "oarlock".limiter rename declared to bound;
alter table "oarlock".limiter
    drop constraint limiter_pkey, drop lap_lane, drop lap_concurrency,
    add version bigint not null default 0, add running bigint not null default 0,
    add changed_at double precision not null default 0, add idle_at double precision not null default 0,
    add waiting_rank bigint default -2147483648, add waiting_turn double precision default 0,
    add line_floor bigint, add line_horizon bigint,
    add paused_until double precision not null default 0, add has_costs boolean not null default false,
    replica identity full, reset (fillfactor);
alter table "oarlock".limiter alter waiting_rank drop default;
create index limiter_by_id on "oarlock".limiter (id, version desc);
update "oarlock".limiter set running = used.jobs
from (
    select limit_id, count(*) as jobs from "oarlock".job j join "oarlock".limit_lane using (lane) where j.state = 'running' group by 1
) used
where id = used.limit_id;
drop table "oarlock".limit_lane;

alter table "oarlock".line add joined_in bigint;
alter table "oarlock".line alter joined_in set default pg_current_xact_id()::text::bigint;
create index line_by_joining on "oarlock".line (limit_id, joined_in, job_id) where joined_in is not null;

alter table "oarlock".lease add schema_version integer;
alter table "oarlock".pause add until double precision, add by_tenant boolean not null default false;

create or replace view "oarlock".any_job as
select
    j.id, j.task, j.queue, j.tenant,
    case when j.lane is not null and j.state = 'ready'
        and (select gate <> '' from "oarlock".lane where id = j.lane order by opened_at desc limit 1)
        then 'blocked' else j.state end as state,
    j.state as stored_state,
    case when j.lane is not null and j.state = 'ready' then (
        select 'limit:' || nullif(substr(gate, strpos(gate, chr(31)) + 1), '') from "oarlock".lane
        where id = j.lane order by opened_at desc limit 1
    ) else j.blocked_on end collate "default" as blocked_on,
    cast(null as text) as reason, j.cancelling, j.args, cast(null as text) as result, j.rank, j.attempts,
    j.crashes, j.last_error, j.retry, j.timeout, j.key, j.flow, j.parent_id, j.lease, j.meta, j.created_at,
    j.run_at, j.expires_at, j.started_at, cast(null as double precision) as finished_at
from "oarlock".job j
union all
select
    id, task, queue, tenant, state, state, cast(null as text), reason, false, args, result, rank, attempts,
    crashes, last_error, retry, timeout, key, flow, parent_id, cast(null as bigint), meta, created_at,
    run_at, cast(null as double precision), started_at, finished_at
from "oarlock".history;

-- `draft` and `put_keyed` stay: an enqueue that is waiting for this migration's locks is still running them.
drop function "oarlock".claim, "oarlock".claim_lap, "oarlock".claim_header, "oarlock".survey;
drop type "oarlock".stream;

-- A worker of version 1 does not count the jobs that it starts under a limit, so it must claim no more.
-- It may finish the jobs that it has: `archive` takes its arguments, and `limits.audit` corrects the rest.

create function "oarlock".survey(since double precision, with_streams boolean) returns void language plpgsql as $$
begin
    raise exception 'this worker is older than the database''s schema, and takes no more jobs: upgrade Oarlock'
        using errcode = 'object_not_in_prerequisite_state';
end $$;

-- Such a worker cannot start, and loses its lease once it has no job left, which ends its process.
create function "oarlock".refuse_old_worker() returns trigger language plpgsql as $$
begin
    if tg_op = 'INSERT' then
        raise exception 'this worker is older than the database''s schema: upgrade Oarlock';
    end if;
    return case when exists (select from "oarlock".job where state = 'running' and lease = new.id) then new end;
end $$;

create trigger refuse_old_worker before insert or update on "oarlock".lease
for each row when (new.kind = 'worker' and new.schema_version is null) execute function "oarlock".refuse_old_worker();

-- Lanes: which one a job is in, announcing its jobs, and choosing the lanes for a claim.
-- store/flow/lanes.py explains lanes and their markers, and has the twins of `lane_of` and `may_serve`.

create function "oarlock".lane_of(queue text, task text, tenant text, flow text) returns text language sql stable as $$
    select case
        when flow is null then null
        when strpos(flow, '"labels":[') = 0 or strpos(flow, '"oarlock.dead_letter"') > 0
        then left(encode(sha256(convert_to(concat_ws(chr(31), queue, task, tenant, flow), 'utf8')), 'hex'), 32)
        else '*' || left(encode(sha256(convert_to(
            concat_ws(chr(31), queue, task, tenant, split_part(flow, '"labels":[', 1)), 'utf8')), 'hex'), 32)
    end
$$;

-- Whatever makes a job in a lane ready must call this, or no claim finds the job.
create function "oarlock".announce(ids bigint[]) returns void language plpgsql set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off
set enable_hashjoin = off set enable_mergejoin = off set jit = off
set plan_cache_mode = force_generic_plan as $$
declare
    moment double precision := "oarlock".now();
begin
    with head as (
        select distinct on (lane) lane, rank, run_at, id, queue, task, tenant, flow from "oarlock".job
        where id = any(ids) and case when lane is not null then state = 'ready' end order by lane, rank, run_at, id
    ), workflows as (
        insert into "oarlock".hint (at, kind, subject) select moment, 'lane', lane from head where flow like '{"workflow":%'
    )
    insert into "oarlock".lane (id, rank, run_at, job_id, turn_at, opened_at, merged_at, queue, task, tenant, group_name, flow)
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
create type "oarlock".label_filter as (required text[], excluded text[], mark text, keys text[]);

create function "oarlock".has_labels(flow text, filter "oarlock".label_filter) returns boolean language sql immutable as $$
    select case when strpos(flow, '"labels":[') > 0
        then flow::jsonb -> 'labels' ?& (filter).required and not flow::jsonb -> 'labels' ?| (filter).excluded
        else cardinality((filter).required) = 0
    end
$$;

create function "oarlock".may_serve(lane text, flow text, filter "oarlock".label_filter) returns boolean language sql immutable as $$
    select case when starts_with(lane, '*')
        then (filter).mark = '' or right(lane, length((filter).mark)) <> (filter).mark
        else "oarlock".has_labels(flow, filter)
    end and case when strpos(flow, '"encryption_key":') > 0
        then left(split_part(flow, '"encryption_key":"', 2), 8) = any((filter).keys) else true
    end
$$;

-- Part of an index of ready jobs or open markers: from a position to `last_rank`, and at most `depth` rows.
-- A marker's position has its `opened_at` for `run_at`.
create type "oarlock".stream as (
    queue text, task text, rank bigint, run_at double precision, id bigint, last_rank bigint, depth integer
);

create function "oarlock".streams(given text) returns "oarlock".stream[] language plpgsql immutable as $$
begin
    return array(
        select row(s ->> 0, s ->> 1, s -> 2, s -> 3, s -> 4, s -> 5, s -> 6)::"oarlock".stream from jsonb_array_elements(given::jsonb) s
    );
end $$;

-- Locks the markers of the lanes that one claim is to serve, all of one queue.
--   heads        the first open marker of each stream that has one, as [stream, rank, opened_at]
--   rank_limit   lowered to the best rank at which markers were left out: no job of a worse rank may be claimed
--   crowded      there were too many markers to look at all, so groups were taken in turn after `after_group`
--   last_group   the last of those groups, or null if they were all the groups
create function "oarlock".lock_lanes(
    streams "oarlock".stream[], filter "oarlock".label_filter, breadth integer, after_group text, inout rank_limit bigint,
    out markers tid[], out heads json, out crowded boolean, out last_group text
) language plpgsql as $$
declare
    queue_name text := streams[1].queue;
    paused text[] := array(select tenant from "oarlock".pause where queue in (queue_name, ''));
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
                select ctid as tid, rank, opened_at from "oarlock".lane
                where gate is null and queue = s.queue and task = s.task
                    and (rank, opened_at) >= (s.rank, s.run_at) and rank <= s.last_rank
                    and tenant <> all(paused) and "oarlock".may_serve(id, flow, filter)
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
        markers := array(select ctid from "oarlock".lane where ctid = any(markers) and gate is null for update skip locked);
        return;
    end if;

    -- One index descent for each group, however many lanes it has. The second pass wraps round to the first group.
    tasks := array(select distinct task from unnest(streams));
    with recursive open as not materialized (
        select group_name from "oarlock".lane
        where gate is null and queue = queue_name and rank = best_rank and opened_at >= oldest
            and task = any(tasks) and tenant <> all(paused) and "oarlock".may_serve(id, flow, filter)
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
            select ctid from "oarlock".lane
            where gate is null and queue = queue_name and rank = best_rank and group_name = name and opened_at >= oldest
                and task || '' = any(tasks) and tenant <> all(paused) and "oarlock".may_serve(id, flow, filter)
            order by group_name desc, opened_at limit breadth / greatest(cardinality(groups), 1) for update skip locked
        ) marker
    );
end $$;

-- A lane as a claim holds it: its one remaining marker, and its group's place in the round.
create type "oarlock".held_lane as (
    marker tid, id text, rank bigint, run_at double precision, job_id bigint, task text, tenant text,
    group_name text, flow text, weight integer, turn integer, rewrite boolean, turn_at double precision
);

-- Reduces each lane's markers to the one with the earliest position. `rewrite` says that it has changed, or is
-- so old that it would hold the stream's position back. Only markers opened since the last merge are looked for,
-- because the earlier ones are dead rows that an old snapshot may be keeping.
create function "oarlock".merge_markers(markers tid[], after_group text, stale_before double precision)
returns "oarlock".held_lane[] language plpgsql as $$
declare
    lanes "oarlock".held_lane[];
begin
    markers := markers || array(
        select other.ctid from (
            -- Without `offset 0` the planner would read all of `lane_by_id`, to spare itself a sort.
            select id, min(merged_at) as since from (select * from "oarlock".lane where ctid = any(markers) offset 0) locked group by id
        ) own,
        lateral (select ctid from "oarlock".lane where id = own.id and opened_at >= own.since for update skip locked) other
        limit cardinality(markers) + 5000
    );
    with held as materialized (
        select *, row_number() over (partition by id order by rank, run_at, job_id) as place,
            lead(true) over (partition by id order by rank, run_at, job_id) as merged
        from (select ctid, * from "oarlock".lane where ctid = any(markers) offset 0) locked
    ), duplicates as (
        delete from "oarlock".lane where ctid = any(array(select ctid from held where place > 1))
    )
    select array(
        select row(
            ctid, id, rank, run_at, job_id, task, tenant, group_name, flow,
            case when strpos(flow, '"weight":') > 0 then (flow::json ->> 'weight')::integer else 1 end,
            dense_rank() over (order by group_name < after_group, group_name),
            merged is not null or opened_at < stale_before, turn_at
        )::"oarlock".held_lane
        from held where place = 1 order by opened_at
    ) into lanes;
    return lanes;
end $$;

-- Limits: locking them, their room, and opening the lanes that wait for them.
-- The SQLite twin of these rules is store/sqlite/limits.py.

create function "oarlock".limits_of(flow text, tenant text) returns table (id text, bound jsonb, cost bigint)
language sql immutable as $$
    select
        case when tenant = '' or bound ? 'shared' then '' else tenant || chr(31) end || (bound ->> 'name'),
        case when bound ? 'cost' then bound - 'cost' else bound end, coalesce((bound -> 'cost')::bigint, 1)
    from jsonb_array_elements(flow::jsonb -> 'limits') bound
$$;

create function "oarlock".concurrency_of(bound jsonb) returns integer language sql immutable
as $$ select case when bound ? 'ordered' then 1 else (bound -> 'concurrency')::integer end $$;

-- A row of `limiter` and where it is. `tid` is null if it is yet to be inserted.
create type "oarlock".held_limit as (
    tid tid, id text, bound text, override jsonb, starts text, running bigint, changed_at double precision,
    waiting_rank bigint, waiting_turn double precision, line_floor bigint, line_horizon bigint,
    paused_until double precision, has_costs boolean
);

-- `now` is when the statement began, and a limit may have changed since. Whoever has locked one judges it by this
-- time, or a pause whose hint has already been acted on would still seem to hold, and keep lanes closed for good.
create function "oarlock".clock_now() returns double precision language sql volatile
as $$ select "oarlock".now() + date_part('epoch', clock_timestamp() - statement_timestamp()) $$;

-- `ids` must be sorted, so that no two callers deadlock. Gives one for each, in that order.
create function "oarlock".lock_limits(ids text[]) returns "oarlock".held_limit[] language plpgsql as $$
declare
    limits "oarlock".held_limit[];
    missing boolean;
begin
    select
        array_agg(row(
            l.ctid, wanted, bound, override::jsonb, starts, coalesce(running, 0), changed_at, waiting_rank, waiting_turn,
            -- A dump restored in another cluster has transaction ids that mean nothing there.
            case when line_horizon <= (select "oarlock".line_horizon()) then line_floor end, line_horizon,
            coalesce(paused_until, 0), coalesce(has_costs, false)
        )::"oarlock".held_limit), bool_or(l.ctid is null)
    into limits, missing
    from unnest(ids) wanted
    left join lateral (select ctid, * from "oarlock".limiter where id = wanted order by version desc limit 1 for update) l on true;
    if missing then
        -- `limiter` has no unique index, so this lock keeps two transactions from inserting one limit. Its holder
        -- must not wait for a row, as that row's holder may be waiting here.
        perform pg_advisory_xact_lock(hashtext('oarlock new limits of oarlock'));
        perform from unnest(limits) absent, lateral (
            select from "oarlock".limiter where id = absent.id order by version desc limit 1 for update nowait
        ) inserted_meanwhile where absent.tid is null;
        if found then
            return "oarlock".lock_limits(ids);
        end if;
    end if;
    return coalesce(limits, '{}');
end $$;

create function "oarlock".save_limits(limits "oarlock".held_limit[]) returns void language plpgsql as $$
declare
    moment double precision := "oarlock".now();
begin
    with given as materialized (
        select *, case when starts is null then moment else greatest(
            moment, "oarlock".last_start(starts) + coalesce((override -> 'per')::float8, (bound::jsonb -> 'per')::float8, 0)
        ) end as idle_at
        from unnest(limits)
    ), changed as (
        update "oarlock".limiter l set
            version = version + 1, bound = g.bound, override = g.override, starts = g.starts, running = g.running,
            changed_at = moment, idle_at = g.idle_at, waiting_rank = g.waiting_rank, waiting_turn = g.waiting_turn,
            line_floor = g.line_floor, line_horizon = g.line_horizon, has_costs = g.has_costs
        from given g where l.ctid = g.tid
    )
    insert into "oarlock".limiter (
        id, bound, starts, running, changed_at, idle_at, waiting_rank, waiting_turn, line_floor, line_horizon, has_costs
    )
    select id, bound, starts, running, moment, idle_at, waiting_rank, waiting_turn, line_floor, line_horizon, has_costs
    from given where tid is null;
end $$;

-- `starts` is a JSON array of [the latest time at which they may start, the jobs' cost], oldest first.
create function "oarlock".start_pairs(starts text) returns double precision[] language sql immutable
as $$ select translate(coalesce(starts, '[]'), '[]', '{}')::double precision[] $$;

create function "oarlock".last_start(starts text) returns double precision language sql immutable
as $$ select split_part(split_part(starts, '[', -1), ',', 1)::double precision $$;

-- How many jobs a rate allows now and, if none, when it next allows one.
create function "oarlock".rate_room(
    starts text, rate bigint, per double precision, moment double precision,
    out room bigint, out free_at double precision
) language plpgsql immutable as $$
declare
    pairs double precision[] := "oarlock".start_pairs(starts);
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
create function "oarlock".room_for_cost(
    l "oarlock".held_limit, declared jsonb, cost bigint, moment double precision, out room bigint, out free_at double precision
) language plpgsql immutable as $$
declare
    bound jsonb := declared || coalesce(l.override, '{}');
    rate bigint := greatest((bound -> 'rate')::bigint, cost);
begin
    if bound ?| '{concurrency,ordered}' then
        room := greatest("oarlock".concurrency_of(bound), cost) - l.running;
    end if;
    if bound ? 'rate' then
        room := least(room, ("oarlock".rate_room(l.starts, rate, (bound -> 'per')::float8, moment)).room);
        if room < cost then
            free_at := ("oarlock".rate_room(l.starts, rate - cost + 1, (bound -> 'per')::float8, moment)).free_at;
        end if;
    end if;
end $$;

-- How many of a limit's closed lanes have room for a job each. It stops at the first that has none, or cheap
-- jobs would keep a costly one waiting for ever.
create function "oarlock".lanes_that_fit(l "oarlock".held_limit, moment double precision, out lanes integer, out free_at double precision)
language plpgsql as $$
declare
    need bigint;
    spent bigint := 0;
    fit record;
begin
    lanes := 0;
    for need in
        select (select greatest(cost, 1) from "oarlock".limits_of(flow, tenant) own where own.id = l.id) from "oarlock".lane
        where gate = l.id and (rank, turn_at) >= (l.waiting_rank, l.waiting_turn) order by rank, turn_at, job_id limit 250
    loop
        fit := "oarlock".room_for_cost(l, l.bound::jsonb, need, moment);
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
create function "oarlock".add_starts(
    starts text, jobs bigint, start_by double precision, per double precision, moment double precision, ample boolean
) returns text language plpgsql immutable as $$
declare
    pairs double precision[] := "oarlock".start_pairs(starts);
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
create function "oarlock".refund_starts(
    starts text, jobs bigint, claimed_at double precision, per double precision, moment double precision
) returns text language plpgsql immutable as $$
declare
    pairs double precision[] := "oarlock".start_pairs(starts);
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
create function "oarlock".trim_slack(
    starts text, running bigint, rate bigint, per double precision, moment double precision
) returns text language plpgsql immutable as $$
declare
    pairs double precision[] := "oarlock".start_pairs(starts);
    last integer := array_length(pairs, 1);
    step double precision := greatest(per / 200, 1e-6);
    started_by double precision := ceil(moment / step) * step;
    later double precision[] := '{}';
    started bigint := 0;
    kept bigint;
begin
    if last > 16 and ("oarlock".rate_room(starts, rate, per, moment)).room >= rate / 2 then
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
create function "oarlock".line_horizon() returns bigint language sql stable
as $$ select pg_snapshot_xmin(pg_current_snapshot())::text::bigint $$;

-- The lowest committed job of an ordered limit. The line is read from `floor`, its last known head, past the dead
-- rows that an old snapshot keeps. A job below `floor` can only have joined in a transaction from `horizon` on.
create function "oarlock".line_head(line_id text, floor bigint, horizon bigint) returns table (head bigint)
language sql stable as $$
    select min(job_id) from (
        (select job_id from "oarlock".line where limit_id = line_id and job_id >= coalesce(floor, 0) order by job_id limit 1)
        union all
        (select job_id from "oarlock".line where limit_id = line_id and joined_in >= horizon and job_id < floor order by joined_in)
    ) candidates
$$;

-- Gives back `freed` places of each limit and its `unstarted` starts, which are JSON pairs of [claimed at, cost].
-- A negative cost is what a job used beyond its own.
-- Then opens as many of its closed lanes as it has room for, and says whether there were any. `ids` are sorted.
create function "oarlock".release_limits(ids text[], freed bigint[], unstarted json[] default null) returns boolean
language plpgsql set lock_timeout = '1s' set extra_float_digits = 1 as $$
declare
    limits "oarlock".held_limit[] := "oarlock".lock_limits(ids);
    moment double precision := "oarlock".clock_now();
    l "oarlock".held_limit;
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
                    then "oarlock".add_starts(l.starts, -item.cost, moment, (bound -> 'per')::float8, moment, false)
                    else "oarlock".refund_starts(l.starts, item.cost, item.at, (bound -> 'per')::float8, moment)
                end;
            end loop;
        end if;
        if l.starts is not null and freed[n] > 0 and bound ? 'rate' and "oarlock".last_start(l.starts) > moment then
            l.starts := "oarlock".trim_slack(l.starts, l.running, (bound -> 'rate')::bigint, (bound -> 'per')::float8, moment);
        end if;
        if l.waiting_rank is null or l.paused_until > moment then
            null;  -- whoever paused it left a hint for when the pause ends
        elsif l.has_costs then
            item := "oarlock".lanes_that_fit(l, moment);
            rooms[n] := item.lanes;
            wake_at[n] := item.free_at;
        else
            room := least("oarlock".concurrency_of(bound) - l.running, 250);
            if bound ? 'rate' then
                item := "oarlock".rate_room(l.starts, (bound -> 'rate')::integer, (bound -> 'per')::float8, moment);
                room := least(room, item.room);
                wake_at[n] := item.free_at;
            end if;
            -- The lanes opened last time have not used the room: they are empty, or no worker serves them.
            rooms[n] := case when room > 0 and freed[n] = 0 and l.changed_at < moment - 0.015 then 250 else room end;
        end if;
        limits[n] := l;
    end loop;

    if 0 < any(rooms) then
        update "oarlock".lane set gate = null, opened_at = moment where ctid = any(array(
            select marker.ctid from unnest(limits) with ordinality held, lateral (
                select ctid from "oarlock".lane
                where gate = held.id and (rank, turn_at) >= (held.waiting_rank, held.waiting_turn)
                order by rank, turn_at, job_id limit rooms[held.ordinality] for update skip locked
            ) marker
            where rooms[held.ordinality] > 0
        ));
        opened := found;
        for item in
            select held.ordinality as n, waiting.*, case when waiting.flow like '%"ordered":%' then (
                select head from "oarlock".line_head(held.id, held.line_floor, held.line_horizon)
            ) end as head
            from unnest(limits) with ordinality held left join lateral (
                select rank, turn_at, flow from "oarlock".lane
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
            perform "oarlock".announce(heads);
        end if;
    end if;
    perform "oarlock".save_limits(array(select held from unnest(limits) held where tid is not null or running > 0));
    insert into "oarlock".hint (at, kind, subject)
    select at, 'limit', id from unnest(wake_at, ids) timer (at, id) where at is not null;
    return opened or cardinality(heads) > 0;
end $$;

-- Acts on the due hints about limits, and says whether there may be more. A `limit` hint names limits to look at
-- again, or is empty for the lanes at rest. A `release` hint is a JSON array of [limit, claimed at, cost, refund].
create function "oarlock".wake_limits(since double precision, most integer, wake boolean) returns boolean
language plpgsql set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off
set enable_hashjoin = off set enable_mergejoin = off set jit = off
set plan_cache_mode = force_generic_plan set extra_float_digits = 1 as $$
declare
    moment double precision := "oarlock".now();
    taken integer;
    ids text[];
    freed bigint[];
    unstarted json[];
    opened boolean := false;
begin
    with hints as (
        delete from "oarlock".hint where ctid = any(array(
            select ctid from "oarlock".hint where at between since and moment and kind in ('limit', 'release')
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
        update "oarlock".lane set gate = null, opened_at = moment
        where ctid = any(array(select ctid from "oarlock".lane where gate = '' for update skip locked));
        opened := found;
        insert into "oarlock".hint (at, kind, subject)
        select moment + 0.25, 'limit', '' where (select true from "oarlock".lane where gate = '' limit 1);
    end if;
    if taken > 0 then
        opened := "oarlock".release_limits(ids, freed, unstarted) or opened;
    end if;
    if opened and wake then
        perform "oarlock".ring('work');
    end if;
    return taken = most;
end $$;

-- Enqueueing. `put` and `put_many` keep the arguments that version 1's producers give them.
-- The SQLite twin of the rules of keys is the view `put`.

-- The row that a spec stands for, with its queue's defaults applied.
create type "oarlock".draft as (
    rank bigint, run_at double precision, state text, queue text, task text, tenant text, blocked_on text,
    expires_at double precision, timeout double precision, retention double precision, retry text, dead_letter text,
    key text, append text, lane text, flow text, parent_id bigint, meta text, line text
);

create function "oarlock".drafts(specs "oarlock".spec[], moment double precision) returns "oarlock".draft[] language plpgsql stable as $$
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
            "oarlock".lane_of(queue_name, s.task, coalesce(s.tenant, ''), s.flow), s.flow, s.parent_id, s.meta, s.line
        )::"oarlock".draft
        from (
            select *, coalesce(queue, 'default') as queue_name, coalesce(run_at, moment + coalesce(delay, 0)) as due
            from unnest(specs)
        ) s
        left join lateral (select * from "oarlock".queue where name = s.queue_name offset 0) q on true
    );
end $$;

-- Inserts job n with the id ids[n], from the draft numbered picks[n]. A job with a null id is left out.
create function "oarlock".insert_jobs(drafts "oarlock".draft[], picks integer[], all_args text[], ids bigint[]) returns void
language plpgsql as $$
declare
    moment double precision := "oarlock".now();
    in_lanes bigint[];
begin
    with given as not materialized (
        select drafts[unnest(picks)] as j, unnest(ids) as id, unnest(all_args) as args offset 0
    ), inserted as (
        insert into "oarlock".job (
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
        insert into "oarlock".line (limit_id, job_id)
        select (drafts[pick]).line, id from unnest(picks, ids) given (pick, id)
        where id is not null and (drafts[pick]).line is not null;
        perform "oarlock".announce(in_lanes);
    end if;
end $$;

-- Locks the batch's keys in the order that every producer uses, so two batches cannot deadlock. Gives `ids` with a
-- null for each job that has a key in common with a stored job or an earlier one of the batch.
create function "oarlock".take_keys(specs "oarlock".spec[], picks integer[], ids bigint[]) returns bigint[] language plpgsql as $$
declare
    moment double precision := "oarlock".now();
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
        insert into "oarlock".job_key (key, kind, tenant, job_id, expires_at)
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
    update "oarlock".job_key set job_id = null where ctid = any(array(
        select k.ctid from (select specs[unnest(picks)] as s, unnest(ids) as id offset 0) given, lateral (
            select ctid from "oarlock".job_key
            where key in ((s).key, (s).idempotency_key) and tenant = coalesce((s).tenant, '') and job_id + 0 = id offset 0
        ) k
        where id in (select unnest(contested)) is true
    ));
    return array(select case when id not in (select unnest(contested)) then id end from unnest(ids) id);
end $$;

-- Enqueues one job whose keys are locked. Gives its id, which is negated unless it is `new_id`.
create function "oarlock".put_contested(s "oarlock".spec, j "oarlock".draft, new_args text, new_id bigint) returns bigint
language plpgsql as $$
declare
    moment double precision := "oarlock".now();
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
                select job_id, expires_at from "oarlock".job_key
                where key = wanted.key and kind = wanted.kind and tenant = j.tenant offset 0
            ) k
        where coalesce(k.expires_at > moment, true)
            and (exists (select from "oarlock".job where id = k.job_id offset 0)
                or exists (select from "oarlock".history where id = k.job_id offset 0))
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
            from "oarlock".job where key = s.key and tenant = j.tenant and blocked_on is distinct from 'cancel';
            -- A job that cannot be replaced has just been claimed or cancelled.
            exit when waiting_id is null or not replaces or "oarlock".replace_job(waiting_id, s, j, new_args);
        end loop;
        put_id := coalesce(
            waiting_id, case when not replaces and s.key_while is distinct from 'waiting' then underway_id end, new_id);
        if put_id = new_id then
            if underway_id is not null then
                j.state := 'blocked';
                j.blocked_on := 'key';
                insert into "oarlock".hint (at, kind, subject) values (moment, 'key', j.tenant || chr(31) || j.key);
            end if;
            perform "oarlock".insert_jobs(array[j], '{1}', array[new_args], array[new_id]);
        end if;
        if put_id = new_id or replaces then
            -- Written even where nothing reads it, so that a rival's older snapshot fails to serialise.
            update "oarlock".job_key set job_id = put_id where key = s.key and kind = 'key' and tenant = j.tenant;
            if s.throttle is not null then
                update "oarlock".job_key set job_id = put_id, expires_at = moment + s.throttle
                where key = s.key and kind = 'throttle' and tenant = j.tenant;
            end if;
        end if;
    end if;

    if s.idempotency_key is not null then
        update "oarlock".job_key set job_id = put_id
        where key = s.idempotency_key and kind = 'idempotency' and tenant = j.tenant and job_id is distinct from put_id;
    end if;
    return case when put_id = new_id then put_id else -put_id end;
end $$;

-- Whether appending would lose the waiting job's items, or leave them encrypted in a job that is not.
create function "oarlock".drops_items(old "oarlock".job, new_args text, new_meta text, field text) returns boolean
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
create function "oarlock".replace_job(job_id bigint, s "oarlock".spec, j "oarlock".draft, new_args text) returns boolean
language plpgsql as $$
#variable_conflict use_variable
declare
    moment double precision := "oarlock".now();
    old "oarlock".job;
begin
    select * into old from "oarlock".job where id = job_id and lease is null and not suspended and not cancelling for update;
    if not found then
        return false;
    end if;
    if s.on_conflict = 'preserve_run_at' and old.attempts = 0 then
        j.run_at := old.run_at;
    end if;
    j.run_at := least(j.run_at, old.created_at + s.max_wait);
    if old.claim > 0 then
        -- What earlier attempts saved belongs to the old arguments.
        delete from "oarlock".checkpoint saved where saved.job_id = job_id;
        delete from "oarlock".workflow_step where workflow_id = job_id;
    end if;
    if s.append is not null then
        perform "oarlock".require(s.max_bytes is null or not "oarlock".drops_items(old, new_args, j.meta, s.append),
            'append would drop the items of the waiting job: give a list, and the same append and encrypt as that job');
        new_args := "oarlock".append_list(old.args, new_args, s.append);
        if octet_length(new_args) > s.max_bytes then
            perform "oarlock".require(false, format('with what is appended, args exceed the limit of %s bytes', s.max_bytes));
        end if;
    end if;
    update "oarlock".job set
        rank = j.rank, run_at = j.run_at, queue = j.queue, task = j.task, args = new_args, expires_at = j.expires_at,
        state = case when old.blocked_on is not null then 'blocked' when j.run_at > moment then 'scheduled' else 'ready' end,
        timeout = j.timeout, retention = j.retention, retry = j.retry, dead_letter = j.dead_letter, append = j.append,
        lane = j.lane, flow = j.flow, meta = j.meta, attempts = 0, crashes = 0, lone_crashes = 0, last_error = null
    where id = job_id;
    if old.flow is distinct from j.flow then
        with departed as (
            delete from "oarlock".line place where place.job_id = job_id and place.limit_id is distinct from j.line
                and place.limit_id = (select id from "oarlock".limits_of(old.flow, j.tenant) where bound ? 'ordered')
            returning place.limit_id
        )
        insert into "oarlock".hint (at, kind, subject) select moment, 'limit', limit_id from departed;
        insert into "oarlock".line (limit_id, job_id) select j.line, job_id where j.line is not null on conflict do nothing;
    end if;
    if j.lane is not null then
        perform "oarlock".announce(array[job_id]);
    end if;
    return true;
end $$;

-- Job n has the spec numbered picks[n]. Gives their ids, negated where no job was created.
create function "oarlock".put_all(specs "oarlock".spec[], picks integer[], all_args text[], wake boolean) returns bigint[]
language plpgsql set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off
set enable_hashjoin = off set enable_mergejoin = off set jit = off
set plan_cache_mode = force_generic_plan as $$
declare
    moment double precision := "oarlock".now();
    drafts "oarlock".draft[] := "oarlock".drafts(specs, moment);
    one "oarlock".draft := drafts[1];
    ids bigint[];
    uncontested bigint[];
begin
    if cardinality(specs) = 1 and num_nonnulls(one.flow, one.key, (specs[1]).idempotency_key) = 0 then
        -- Where only the arguments vary, this costs a third less.
        with inserted as (
            insert into "oarlock".job (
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
        ids := array(select nextval('"oarlock".job_id') from generate_series(1, cardinality(picks)));
        uncontested := case when exists (select from unnest(specs) where coalesce(key, idempotency_key) is not null)
            then "oarlock".take_keys(specs, picks, ids) else ids
        end;
        perform "oarlock".insert_jobs(drafts, picks, all_args, uncontested);
        if array_position(uncontested, null) is not null then
            for n in 1 .. cardinality(ids) loop
                continue when uncontested[n] is not null;
                ids[n] := "oarlock".put_contested(specs[picks[n]], drafts[picks[n]], all_args[n], ids[n]);
            end loop;
            -- Rows that were inserted only to be locked, which no job's ending would clear.
            delete from "oarlock".job_key where ctid = any(array(
                select unused.ctid from unnest(specs) s, lateral (
                    select ctid from "oarlock".job_key
                    where key = s.key and tenant = coalesce(s.tenant, '') and job_id is null offset 0
                ) unused
            ));
        end if;
    end if;
    if wake then
        wake := "oarlock".ring('work');
    end if;
    return ids;
end $$;

create or replace function "oarlock".put(s "oarlock".spec, new_args text, wake boolean, out id bigint, out created boolean)
language plpgsql as $$
begin
    id := ("oarlock".put_all(array[s], '{1}', array[new_args], wake))[1];
    created := id > 0;
    id := abs(id);
end $$;

create or replace function "oarlock".put_many(specs_json text, picks text, all_args text, wake boolean) returns text
language plpgsql as $$
begin
    return array_to_json("oarlock".put_all(
        array(select s from json_populate_recordset(null::"oarlock".spec, specs_json::json) s),
        picks::integer[], string_to_array(all_args, chr(30)), wake
    ));
end $$;

-- A refused append gives null if it was too large, as released producers expect, and '' if it would drop items.
create or replace function "oarlock".put_appending(specs_json text, picks text, all_args text, wake boolean) returns text
language plpgsql as $$
begin
    return "oarlock".put_many(specs_json, picks, all_args, wake);
exception when invalid_parameter_value then
    return case when sqlerrm like '%would drop%' then '' end;
end $$;

-- The checks of SQL producers that gain lists of delays, costs and `on_failure`.

create or replace function "oarlock".checked_retry(retry json) returns text language plpgsql strict as $$
declare
    r record;
begin
    perform "oarlock".require_fields('retry', retry, array['attempts', 'delay', 'backoff', 'factor', 'max_delay', 'jitter']);
    select * into r from json_to_record(retry) as (
        attempts integer, delay json, backoff text,
        factor double precision, max_delay double precision, jitter double precision);
    if json_typeof(r.delay) = 'array' then
        perform
            "oarlock".require(json_array_length(r.delay) between 1 and 100, 'a retry can list 1 to 100 delays'),
            "oarlock".require(
                coalesce(r.backoff, 'exponential') = 'exponential' and coalesce(r.factor, 2) = 2
                    and coalesce(r.max_delay, 21600) = 21600,
                'a list of retry delays cannot be combined with backoff, factor or max_delay');
        r.delay := json_agg("oarlock".checked_number('retry delay', coalesce(value::float8, -1), 0))
        from json_array_elements_text(r.delay);
    else
        r.delay := to_json("oarlock".checked_number('retry delay', (r.delay #>> '{}')::float8, 0));
    end if;
    perform
        "oarlock".checked_number('retry attempts', r.attempts, 1),
        "oarlock".checked_number('retry factor', r.factor, 1, 1000), "oarlock".checked_number('retry max_delay', r.max_delay, 0),
        "oarlock".checked_number('retry jitter', r.jitter, 0, 1),
        "oarlock".require(r.backoff in ('exponential', 'linear', 'fixed'), 'retry backoff must be exponential, linear or fixed');
    return json_strip_nulls(to_json(r));
end $$;

create or replace function "oarlock".checked_limits(limits json) returns json language plpgsql strict as $$
declare
    checked json;
begin
    perform "oarlock".require(json_typeof(limits) = 'array', 'limits must be a JSON array');
    perform "oarlock".require_fields(
        'a limit', value, array['name', 'concurrency', 'rate', 'per', 'ordered', 'shared', 'cost', 'on_failure'])
    from json_array_elements(limits);
    with given as (
        select
            "oarlock".checked_name('a limit''s name', coalesce(name, '')) as name,
            "oarlock".checked_number('a limit''s concurrency', concurrency, 1)::integer as concurrency,
            "oarlock".checked_number('a limit''s rate', rate, 1)::integer as rate,
            "oarlock".checked_number('a limit''s per', coalesce(per, sign(rate)), 0.000001) as per,
            nullif(ordered, false) as ordered, nullif(shared, false) as shared,
            nullif(ceil("oarlock".checked_number('a limit''s cost', cost, 0, 2147483647))::integer, 1) as cost,
            nullif(on_failure, 'hold') as on_failure
        from json_to_recordset(limits) as (
            name text, concurrency integer, rate integer, per double precision, ordered boolean, shared boolean,
            cost double precision, on_failure text)
    )
    select json_agg(given order by name collate "C") into checked from given;
    perform
        "oarlock".require(count(*) <= 16, 'a job can have at most 16 limits'),
        "oarlock".require(count(*) = count(distinct name), 'two limits have the same name'),
        "oarlock".require(count(ordered) <= 1, 'a job can have only one ordered limit'),
        "oarlock".require(bool_and(num_nonnulls(concurrency, rate, ordered) > 0), 'a limit needs concurrency, rate or ordered'),
        "oarlock".require(bool_and(per is null or rate is not null), 'a limit has per but no rate'),
        "oarlock".require(bool_and(ordered is null or coalesce(concurrency, 1) = 1), 'an ordered limit runs one job at a time'),
        "oarlock".require(bool_and(ordered is null or cost is null), 'an ordered limit has no cost'),
        "oarlock".require(bool_and(cost <= least(concurrency, rate)), 'a job costs more than its limit can ever fit'),
        "oarlock".require(bool_and(on_failure is null or (on_failure = 'continue' and ordered is not null)),
            'on_failure must be hold or continue, and needs an ordered limit')
    from json_to_recordset(checked) as (
        name text, concurrency integer, rate integer, per real, ordered boolean, cost integer, on_failure text);
    return checked;
end $$;

-- Published declarations, and applying them for SQL producers. model/declarations/ explains the columns.

create table "oarlock".declaration (
    task text collate "C" not null,
    version text collate "C" not null,
    published_at double precision not null,
    seen_at double precision not null,
    takes_more boolean not null,
    options text not null,
    args_schema text not null,
    pieces text not null,
    parameters text not null,
    primary key (task, version)
);

-- What is wrong with the names and the outermost types of the arguments, if anything.
create function "oarlock".misfit(d "oarlock".declaration, args jsonb) returns text language sql stable as $$
    select format('argument %L is missing', name) from jsonb_each(d.parameters::jsonb) p (name, rule)
    where rule -> 'required' = 'true' and not args ? name
    union all
    select format(case when rule is null then 'it has no parameter %L' else 'argument %L has the wrong type' end, name)
    from jsonb_each(args) given (name, value), lateral (select d.parameters::jsonb -> name) p (rule)
    where case when rule is null then not d.takes_more and not starts_with(name, '_')
        else rule -> 'types' <> 'null' and not rule -> 'types' ? case jsonb_typeof(value)
            when 'string' then 'text' when 'boolean' then value::text
            when 'number' then case when strpos(value::text, '.') = 0 then 'integer' else 'real' end
            else jsonb_typeof(value)
        end
    end
    limit 1
$$;

-- A piece's part of an option's JSON, or null if it cannot be filled in.
create function "oarlock".filled_piece(piece jsonb, args jsonb) returns text language sql stable as $$
    select case
        when jsonb_typeof(piece) = 'string' then piece #>> '{}'
        when (args ? (piece #>> '{path,0}')) is not true then piece ->> 'default'
        when piece ? 'is_cost' then case when jsonb_typeof(value) = 'number' then ceil(value::numeric)::text end
        when jsonb_typeof(value) = 'string' then substr(left(value::text, -1), 2)
        when jsonb_typeof(value) in ('number', 'boolean') then initcap(value::text)
        when jsonb_typeof(value) = 'null' then 'None'
    end
    from (select args #> array(select jsonb_array_elements_text(piece -> 'path'))) found (value)
$$;

-- A job's options, with the declared ones where it gives none.
create function "oarlock".with_declaration(given text, args_text text) returns text language plpgsql stable as $$
declare
    d "oarlock".declaration;
    options jsonb;
    args jsonb;
    complaint text;
    item record;
begin
    select * into d from "oarlock".declaration where task = given::json ->> 'task' order by published_at desc, version limit 1;
    if not found then
        return given;
    end if;
    -- jsonb cannot hold a NUL, and this copy is only looked at.
    args := replace("oarlock".checked_args(args_text), '\u0000', '\ufffd');
    complaint := "oarlock".misfit(d, args);
    perform
        "oarlock".require(d.options::jsonb -> 'encrypt' is distinct from 'true',
            format('%s is declared with encrypt, which SQL cannot do', d.task)),
        "oarlock".require(exists (select from "oarlock".declaration other where task = d.task and "oarlock".misfit(other, args) is null),
            format('the arguments do not fit the published declaration of %s: %s', d.task, complaint));
    options := jsonb_strip_nulls(given::jsonb);
    for item in
        select option, string_agg(filled, '' order by n) as filled, count(*) = count(filled) as is_whole
        from jsonb_each(d.pieces::jsonb - '{executor,secret,encrypt,job_set}'::text[]) declared (option, pieces),
            jsonb_array_elements(pieces) with ordinality p (piece, n), "oarlock".filled_piece(piece, args) filled
        where not options ? option and not (option = 'delay' and options ? 'run_at')
        group by option
    loop
        perform "oarlock".require(item.is_whole, format(
            'the declared %1$s of %2$s cannot be filled in from these arguments: give %1$s too', item.option, d.task));
        options := options || jsonb_build_object(item.option, item.filled::jsonb);
    end loop;
    return options;
end $$;

-- Job n has options[n] and args[n]. Options that many jobs share are checked once.
create or replace function "oarlock".enqueue_all(options text[], args text[]) returns table (id bigint, created boolean)
language plpgsql as $$
declare
    specs text;
    picks text;
begin
    if cardinality(options) = 0 then
        return;
    end if;
    if exists (select from "oarlock".declaration) then
        options := array(select "oarlock".with_declaration(given, own) from unnest(options, args) job (given, own));
    end if;
    select json_agg("oarlock".spec_from_json(given::json) order by given) into specs
    from (select distinct given collate "C" as given from unnest(options) given) kinds;
    select array_agg(pick order by n) into picks
    from (
        select n, dense_rank() over (order by given collate "C") as pick from unnest(options) with ordinality u (given, n)
    ) jobs;
    return query
    select abs(signed::bigint), signed::bigint > 0 from json_array_elements_text("oarlock".put_many(
        specs, picks, array_to_string(array(select "oarlock".checked_args(each) from unnest(args) each), chr(30)), "oarlock".wakes()
    )::json) signed;
end $$;

create or replace function "oarlock".enqueue(
    task text,
    args anycompatible default '{}'::text,
    queue text default null,
    priority integer default null,
    delay double precision default null,
    run_at timestamptz default null,
    retry json default null,
    timeout double precision default null,
    expires double precision default null,
    key text default null,
    on_conflict text default null,
    key_while text default null,
    append text default null,
    debounce double precision default null,
    max_wait double precision default null,
    throttle double precision default null,
    idempotency_key text default null,
    limits json default null,
    "group" text default null,
    weight integer default null,
    tenant text default null,
    labels text[] default null,
    dead_letter text default null,
    retention double precision default null
) returns bigint language plpgsql as $$
begin
    if exists (select from "oarlock".declaration d where d.task = enqueue.task) then
        return placed.id from (
            select
                task, queue, priority, delay, run_at, retry, timeout, expires, key, on_conflict, key_while, append,
                debounce, max_wait, throttle, idempotency_key, limits, "group", weight, tenant, labels, dead_letter,
                retention
        ) given, "oarlock".enqueue_all(array[to_json(given)::text], array[args::text]) placed;
    end if;
    return ("oarlock".put(
        "oarlock".checked_spec(
            task, queue, priority, delay, run_at, retry, timeout, expires, key, on_conflict, key_while, append,
            debounce, max_wait, throttle, idempotency_key, limits, "group", weight, tenant, labels, dead_letter,
            retention),
        "oarlock".checked_args(args::text), "oarlock".wakes()
    )).id;
end $$;

-- Finding work, and claiming jobs that are in no lane. The plans are pinned on the functions, which survives
-- transaction pooling.

-- When a job or a hint is next due and, given a `scope`, the head of every stream of plain jobs and of open markers:
-- one index descent each, however long the stream. A task's eighth priority stands for all below it.
create function "oarlock".find_work(
    since double precision, scope json, out moment double precision, out next_due double precision,
    out next_hint double precision, out limit_hints_due boolean, out other_hints_due boolean,
    out streams text, out lane_streams text
) language plpgsql stable set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off
set enable_hashjoin = off set enable_mergejoin = off set jit = off
set plan_cache_mode = force_generic_plan set extra_float_digits = 1 as $$
declare
    filter "oarlock".label_filter;
    queues text[];
    tasks text[];
begin
    moment := "oarlock".now();
    select
        (select run_at from "oarlock".job where state = 'scheduled' and run_at >= since order by run_at limit 1),
        (select at from "oarlock".hint where at >= since order by at limit 1)
    into next_due, next_hint;
    limit_hints_due := false;
    other_hints_due := false;
    if next_hint <= moment then
        -- Behind a hundred of one sort there may be some of the other.
        select bool_or(is_limit) or count(*) = 100, bool_or(not is_limit) or count(*) = 100
        into limit_hints_due, other_hints_due from (
            select kind in ('limit', 'release') as is_limit from "oarlock".hint where at between next_hint and moment
            order by at limit 100
        ) due;
    end if;
    if scope is null then
        return;
    end if;
    with recursive head as (
        (
            select queue, task, rank, run_at, id, 1 as depth from "oarlock".job
            where state = 'ready' and lane is null order by queue, task, rank, run_at, id limit 1
        )
        union all
        select following.*, case when (following.queue, following.task) = (head.queue, head.task) then depth + 1 else 1 end
        from head, lateral (
            select queue, task, rank, run_at, id from "oarlock".job
            where state = 'ready' and lane is null and (queue, task, rank)
                > (head.queue, head.task, case when head.depth < 8 then head.rank else 2147483648 end)
            order by queue, task, rank, run_at, id limit 1
        ) following
    )
    select json_agg(json_build_array(queue, task, rank, run_at, id, case when depth < 8 then rank else 2147483648 end))
    into streams from head h where not exists (select from "oarlock".pause where queue = h.queue and tenant = '' offset 0);

    if (select true from "oarlock".lane where gate is null order by queue, task limit 1) is null then
        return;
    end if;
    select s.* into queues, tasks from json_to_record(scope) s (queues text[], tasks text[]);
    filter := json_populate_record(filter, scope -> 'labels');
    with recursive kind as (
        (select queue, task from "oarlock".lane where gate is null order by queue, task limit 1)
        union all
        select following.* from kind, lateral (
            select queue, task from "oarlock".lane where gate is null and (queue, task) > (kind.queue, kind.task)
            order by queue, task limit 1
        ) following
    ), head as (
        select queue, task, -2147483649 as rank, 0::float8 as opened_at, 0 as depth,
            array(select tenant from "oarlock".pause where queue in (kind.queue, '')) as paused
        from kind where (queues is null or queue = any(queues)) and (tasks is null or task = any(tasks))
        union all
        select queue, task, following.*, depth + 1, paused from head, lateral (
            select rank, opened_at from "oarlock".lane
            where gate is null and queue = head.queue and task = head.task and rank > head.rank
                and tenant <> all(paused) and "oarlock".may_serve(id, flow, filter)
            order by rank, opened_at limit 1
        ) following
        where depth < 8 and '' <> all(paused)
    )
    select json_agg(json_build_array(queue, task, rank, opened_at, 0, case when depth < 8 then rank else 2147483648 end))
    into lane_streams from head where depth > 0;
end $$;

-- A claim's fields as the inside of a JSON array, without those that most jobs leave empty.
create function "oarlock".claim_header(j "oarlock".job, source bigint) returns text language sql stable as $$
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
create function "oarlock".start_jobs(
    lease_id bigint, jobs tid[], sources integer[], inline_bytes integer, out headers text, out arguments text
) language plpgsql as $$
declare
    moment double precision := "oarlock".now();
begin
    if sources is null then
        with claimed as (
            update "oarlock".job j
            set state = 'running', lease = lease_id, claim = claim + 1, attempts = attempts + 1, started_at = moment
            where ctid = any(jobs)
            returning "oarlock".claim_header(j, 0) as header, case when octet_length(args) <= inline_bytes then args else '' end as args
        )
        select '[[' || string_agg(header, '],[') || ']]', string_agg(args, chr(30)) into headers, arguments from claimed;
    else
        with claimed as (
            update "oarlock".job j
            set state = 'running', lease = lease_id, claim = claim + 1, attempts = attempts + 1, started_at = moment
            from (select unnest(jobs) as tid, unnest(sources) as source) given where j.ctid = given.tid
            returning "oarlock".claim_header(j, source) as header, case when octet_length(args) <= inline_bytes then args else '' end as args
        )
        select '[[' || string_agg(header, '],[') || ']]', string_agg(args, chr(30)) into headers, arguments from claimed;
    end if;
    perform "oarlock".hold_lease(lease_id);
end $$;

-- Claims the first `wanted` jobs of the streams. A job's `source` is the index of its stream.
create function "oarlock".claim_plain(
    lease_id bigint, streams_json text, wanted integer, inline_bytes integer, out moment double precision,
    out headers text, out arguments text, out has_more boolean, out tenants_paused boolean
) language plpgsql set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off
set enable_hashjoin = off set enable_mergejoin = off set jit = off
set plan_cache_mode = force_generic_plan set extra_float_digits = 1 as $$
declare
    streams "oarlock".stream[] := "oarlock".streams(streams_json);
    quotas integer[];
    jobs tid[];
    sources integer[];
begin
    moment := "oarlock".now();
    has_more := false;
    if cardinality(streams) > 1 then
        -- The streams are merged without locks, so that only the jobs that are taken get locked.
        with seen as materialized (
            select s.ordinality as n, s.depth, j.* from unnest(streams) with ordinality s, lateral (
                select *, row_number() over () as place from (
                    select rank, run_at, id from "oarlock".job
                    where state = 'ready' and lane is null and queue = s.queue and task = s.task
                        and (rank, run_at, id) >= (s.rank, s.run_at, s.id) and rank <= s.last_rank
                    order by rank, run_at, id limit s.depth
                ) first_few
            ) j
            where not exists (select from "oarlock".pause where queue = s.queue and tenant = '' offset 0)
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
                select ctid from "oarlock".job
                where state = 'ready' and lane is null and queue = s.queue and task = s.task
                    and (rank, run_at, id) >= (s.rank, s.run_at, s.id) and rank <= s.last_rank
                order by rank, run_at, id limit coalesce(quotas[s.ordinality], wanted) for update skip locked
            ) j
            where coalesce(quotas[s.ordinality], wanted) > 0
                and not exists (select from "oarlock".pause where queue = s.queue and tenant = '' offset 0)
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
        select * into headers, arguments from "oarlock".start_jobs(lease_id, jobs, case when 0 < any(sources) then sources end, inline_bytes);
        tenants_paused := exists (select from "oarlock".pause where tenant <> '');
    end if;
end $$;

-- The claim of jobs in lanes, which is where limits are checked. The SQLite twin is store/sqlite/lane_claim.py.
-- Markers and jobs are locked with `skip locked`, so workers take different lanes. Only limits are waited for.

-- LaneRequest in model/claims.py explains the fields.
create type "oarlock".lane_request as (
    lease bigint, wanted integer, prompt integer, breadth integer, rank_limit bigint, after_group text, credit integer,
    least_slack double precision, ample_slack double precision, inline_bytes integer
);

-- Locks the first jobs of the lanes that have room, and gives them in the order in which they are to be dealt:
-- by priority, then the groups in turn by weight, then by due time. `heads` has the only job that an ordered lane
-- may offer. `credits` says how many more jobs each one's group may have in the same turn.
create function "oarlock".lock_offers(
    r "oarlock".lane_request, filter "oarlock".label_filter, lanes "oarlock".held_lane[], rooms integer[], heads bigint[],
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
                filter.mark = '' or not starts_with(l.id, '*') or "oarlock".has_labels(flow, filter) as fits
            from (
                select ctid as tid, rank, run_at, id, flow from "oarlock".job
                where state = 'ready' and lane = l.id and (rank, run_at, id) >= (l.rank, l.run_at, l.job_id)
                    and rank <= r.rank_limit and heads[l.ordinality] is null
                order by rank, run_at, id limit l.depth for update skip locked
            ) first_few
            union all
            -- The head of a line goes next whatever its own priority, so it takes the rank of its lane.
            select tid, l.rank, run_at, id, 1, filter.mark = '' or not starts_with(l.id, '*') or "oarlock".has_labels(flow, filter)
            from (
                select ctid as tid, run_at, id, flow from "oarlock".job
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
create function "oarlock".move_markers(
    lanes "oarlock".held_lane[], changed integer[], taken integer[], gates text[], starved boolean[]
) returns table (n integer, gate text, task text, rank bigint, turn_at double precision, reranked boolean)
language plpgsql as $$
#variable_conflict use_column
declare
    moment double precision := "oarlock".now();
begin
    return query
    with next as materialized (
        select given.n, (l).marker, (l).group_name, (l).rank as old_rank, head.*, given.place,
            coalesce(gates[given.n], case when starved[given.n] and head.rank <= (l).rank then '' end) as gate
        from (select n, place, lanes[n] as l from unnest(changed) with ordinality u (n, place) offset 0) given
        left join lateral (
            select rank, run_at, id from "oarlock".job
            where state = 'ready' and lane = (l).id and (rank, run_at, id) >= ((l).rank, (l).run_at, (l).job_id)
            order by rank, run_at, id limit 1
        ) head on true
    ), emptied as (
        delete from "oarlock".lane where ctid = any(array(select marker from next where id is null))
    ), moved as (
        update "oarlock".lane l set
            rank = next.rank, run_at = next.run_at, job_id = next.id, gate = next.gate,
            turn_at = case when next.group_name = '' then next.run_at when taken[next.n] > 0 then moment else l.turn_at end,
            opened_at = moment + 1e-6 * place, merged_at = moment
        from next where l.ctid = next.marker and next.id is not null
        returning next.n, l.gate::text collate "default", l.task::text collate "default", l.rank, l.turn_at, l.rank <> old_rank
    )
    select * from moved;
end $$;

-- Gives the claims, and a report that LaneReport in model/claims.py explains.
create function "oarlock".claim_from_lanes(
    request_json text, streams_json text, filter_json text,
    out moment double precision, out headers text, out arguments text, out report text
) language plpgsql set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off
set enable_hashjoin = off set enable_mergejoin = off set jit = off
set plan_cache_mode = force_generic_plan set extra_float_digits = 1 set lock_timeout = '1s' as $$
declare
    r "oarlock".lane_request := json_populate_record(null::"oarlock".lane_request, request_json::json);
    filter "oarlock".label_filter := json_populate_record(null::"oarlock".label_filter, filter_json::json);
    picked record;
    offers record;
    item record;
    lanes "oarlock".held_lane[];
    limits "oarlock".held_limit[];
    l "oarlock".held_limit;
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
    moment := "oarlock".now();
    picked := "oarlock".lock_lanes(
        "oarlock".streams(streams_json), filter, r.breadth, r.after_group || case when r.credit > 0 then '' else chr(1) end, r.rank_limit);
    if cardinality(picked.markers) = 0 then
        report := json_strip_nulls(json_build_object('heads', picked.heads, 'group', picked.last_group));
        return;
    end if;
    r.rank_limit := picked.rank_limit;
    lanes := "oarlock".merge_markers(
        picked.markers, r.after_group || case when r.credit > 0 then '' else chr(1) end,
        case when picked.crowded then '-infinity' else moment - 1 end);

    with uses as materialized (
        select held.ordinality as n, own.*, dense_rank() over (order by own.id collate "C") as k
        from unnest(lanes) with ordinality held, "oarlock".limits_of(held.flow, held.tenant) own
        where held.flow like '{"limits":%'
    )
    select
        array_agg(each_use.n), array_agg(each_use.k), array_agg(each_use.bound), array_agg(each_use.cost),
        array(select min(id) from uses group by uses.k order by uses.k)
    into use_lane, use_limit, use_bound, use_cost, limit_ids from (select * from uses order by uses.n) each_use;
    limits := case when use_lane is not null then "oarlock".lock_limits(limit_ids) else '{}' end;
    -- A job's slack counts from here, so that a wait for a limit's lock does not use it up.
    locked_at := "oarlock".clock_now();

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
            last_room[k] := case when l.paused_until > locked_at then 0 else "oarlock".concurrency_of(bound) - l.running end;
            has_costs[k] := has_costs[k] or l.has_costs;
            if bound ? 'rate' then
                item := "oarlock".rate_room(l.starts, (bound -> 'rate')::integer, (bound -> 'per')::float8, locked_at);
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
                select true from "oarlock".lane
                where gate = l.id and (rank, turn_at) >= (l.waiting_rank, l.waiting_turn)
                    and (rank, turn_at, job_id) < ((lanes[n]).rank, (lanes[n]).turn_at, (lanes[n]).job_id)
                order by rank, turn_at, job_id limit 1
            ) then 0 else ("oarlock".room_for_cost(l, use_bound[u], need, locked_at)).room end;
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
        horizon := "oarlock".line_horizon();
        heads := array(
            select case when given.k is not null and rooms[given.n] > 0 then coalesce((
                select head from "oarlock".line_head((limits[given.k]).id, (limits[given.k]).line_floor, (limits[given.k]).line_horizon)
            ), 0) end
            from unnest(line_limit) with ordinality given (k, n)
        );
    end if;

    -- Deal the jobs. Those with little slack must start at once, so only `prompt` of them are taken.
    offers := "oarlock".lock_offers(r, filter, lanes, rooms, heads);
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
        select * into headers, arguments from "oarlock".start_jobs(r.lease, chosen, sources, r.inline_bytes);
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
            perform from "oarlock".job where id = heads[n] and case when lane = (lanes[n]).id then state = 'ready' end;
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

    for item in select * from "oarlock".move_markers(lanes, changed, taken, gates, starved) loop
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
                l.starts := "oarlock".add_starts(
                    l.starts, admitted[k], locked_at + slacks[k], (bound -> 'per')::float8, locked_at, ample[k]);
            end if;
            if touched[k] and bound ? 'rate' then
                wake_at[k] := ("oarlock".rate_room(l.starts, (bound -> 'rate')::integer, (bound -> 'per')::float8, locked_at)).free_at;
            end if;
        end if;
        if touched[k] and has_costs[k] then
            wake_at[k] := locked_at + 0.02;  -- `release_limits` works out when the first closed lane will fit
        end if;
        touched[k] := true;
        limits[k] := l;
    end loop;
    if true = any(touched) then
        perform "oarlock".save_limits(array(select limits[given.k] from unnest(touched) with ordinality given (saves, k) where saves));
    end if;
    insert into "oarlock".hint (at, kind, subject)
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

-- Finishing: moving jobs to the history, and freeing their keys and limits in the same statement.

-- `holds` is the job's key, or its flow.
create type "oarlock".ended_job as (id bigint, tenant text, holds text);

-- Deletes the rows of keys that these jobs were the last to take. Any other key may have a successor, and gets a
-- hint that starts it: says whether there were any.
create function "oarlock".free_keys(jobs "oarlock".ended_job[]) returns boolean language plpgsql as $$
begin
    with judged as materialized (
        select ended.*, (
            select ctid from "oarlock".job_key
            where key = holds and kind = 'key' and tenant = ended.tenant and job_id + 0 = ended.id for update skip locked
        ) as unused
        from unnest(jobs) ended
    ), freed as (
        delete from "oarlock".job_key where ctid = any(array(select unused from judged))
    )
    insert into "oarlock".hint (at, kind, subject) select "oarlock".now(), 'key', tenant || chr(31) || holds from judged where unused is null;
    return found;
end $$;

-- Takes completed jobs out of their lines and their limits' counts. Says whether that opened a lane.
create function "oarlock".free_limits(jobs "oarlock".ended_job[]) returns boolean language plpgsql as $$
declare
    ids text[];
    freed bigint[];
begin
    with uses as materialized (
        select own.id, own.bound ? 'ordered' as ordered, own.cost, alike.job_ids
        from (select holds collate "C", tenant collate "C", array_agg(id) as job_ids from unnest(jobs) group by 1, 2) alike,
            "oarlock".limits_of(holds, tenant) own
    ), departed as (
        delete from "oarlock".line where ctid = any(array(
            select (select ctid from "oarlock".line where limit_id = uses.id and job_id = ended) from uses, unnest(job_ids) ended
            where ordered
        ))
    )
    select array_agg(id), array_agg(total) into ids, freed
    from (select id collate "C", sum(cardinality(job_ids) * cost) as total from uses group by 1 order by 1) by_limit;
    return "oarlock".release_limits(ids, freed);
end $$;

-- Moves jobs to the history. The two objects give, by id, each claim number other than 1, and each result other
-- than null or, if the jobs did not complete, each last error.
--
-- With `completing` it takes only jobs that are running as usual, and also does all that follows from their end.
-- Without, the caller has them locked and may keep its transaction open, so it leaves hints for those things.
drop function "oarlock".archive;
create function "oarlock".archive(
    ids bigint[], claims jsonb, bodies jsonb, final_state text, why text, completing boolean, wake boolean
) returns text language plpgsql set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off
set enable_hashjoin = off set enable_mergejoin = off set jit = off
set plan_cache_mode = force_generic_plan as $$
declare
    moment double precision := "oarlock".now();
    completed boolean := final_state = 'completed';
    all_first boolean := claims = '{}';
    usual_wait text := current_setting('lock_timeout');
    moved text;
    keyed "oarlock".ended_job[];
    limited "oarlock".ended_job[];
    parents bigint[];
    has_work boolean := false;
begin
    bodies := nullif(bodies, '{}');
    if completing then
        -- These jobs are not locked first, which would cost each a write. So one that is locked fails the batch.
        perform set_config('lock_timeout', '50ms', true);
    end if;
    with gone as (
        delete from "oarlock".job
        where id = any(ids)
            and claim = case when all_first then 1 else coalesce((claims ->> id::text)::integer, 1) end
            and case when completing then lease is not null and not cancelling and retention is distinct from 0 else true end
        returning
            id, rank, run_at, created_at, claim, attempts, crashes, started_at, queue, task, tenant, args,
            timeout, retention, retry, dead_letter, key, lane, flow, parent_id, meta, last_error
    ), kept as (
        insert into "oarlock".history (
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
        array_agg(row(id, tenant, key)::"oarlock".ended_job) filter (where key is not null and completing),
        array_agg(row(id, tenant, split_part(flow, ',"labels":[', 1) || case when flow like '%,"labels":[%' then '}' else '' end)::"oarlock".ended_job)
            filter (where flow like '{"limits":%' and completing),
        array_agg(parent_id) filter (where parent_id is not null and completing)
    into moved, keyed, limited, parents from kept;
    perform set_config('lock_timeout', usual_wait, true);

    if parents is not null then
        insert into "oarlock".hint (at, kind, subject) select distinct moment, 'child_ended', parent::text from unnest(parents) parent;
        has_work := true;
    end if;
    if keyed is not null then
        has_work := "oarlock".free_keys(keyed) or has_work;
    end if;
    if limited is not null then
        has_work := "oarlock".free_limits(limited) or has_work;
    end if;
    if wake and has_work then
        perform "oarlock".ring('work');
    end if;
    if wake then
        perform "oarlock".ring('ended');
    end if;
    return moved;
end $$;

-- Durable tasks, streams and job sets.

alter table "oarlock".checkpoint add position integer;
alter table "oarlock".checkpoint add saved_at double precision;
alter table "oarlock".checkpoint add undo text;

alter table "oarlock".workflow_step add revision bigint not null default 0;
create index workflow_step_by_revision on "oarlock".workflow_step (workflow_id, revision);
create index workflow_step_running on "oarlock".workflow_step (workflow_id) where state = 'running';

create table "oarlock".stream_value (
    job_id bigint not null,
    position bigint not null,
    run integer not null,
    -- How far its task had come: the last `position` given to a checkpoint.
    checkpoint_position integer not null default 0,
    value text not null,
    primary key (job_id, position)
);

-- Saves a checkpoint in one round trip, if the attempt still holds its job. A step that has an undo is saved even
-- while its job is being cancelled, or its effect would never be undone.
create function "oarlock".record_checkpoint(
    of_job bigint, of_claim integer, new_name text, new_kind text, new_value text, new_position integer, new_undo text
) returns boolean language plpgsql set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off
set enable_hashjoin = off set enable_mergejoin = off set jit = off
set plan_cache_mode = force_generic_plan as $$
begin
    perform from "oarlock".job
    where id = of_job and claim = of_claim and lease is not null and (not cancelling or new_undo is not null) for update;
    if not found then
        return false;
    end if;
    insert into "oarlock".checkpoint (job_id, name, kind, value, position, saved_at, undo)
    values (of_job, new_name, new_kind, new_value, new_position, "oarlock".now(), new_undo)
    on conflict (job_id, name) do update
    set kind = new_kind, value = new_value, position = new_position, saved_at = "oarlock".now(), undo = new_undo;
    return true;
end $$;

-- Makes an unfinished job a member of a set. Says whether it could: a job has only one parent or set.
create function "oarlock".add_to_job_set(job_set bigint, job_id bigint) returns boolean language plpgsql set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off
set enable_hashjoin = off set enable_mergejoin = off set jit = off
set plan_cache_mode = force_generic_plan as $$
begin
    perform from "oarlock".job where id = job_set and task = 'oarlock.job_set' and blocked_on in ('open', 'members') for key share;
    perform "oarlock".require(found, format('job set %s has ended, or does not exist', job_set));
    update "oarlock".job set parent_id = job_set, meta = left(coalesce(meta, '{}'), -1)
        || case when meta is null then '' else ',' end || '"job_set":' || job_set || '}'
    where id = job_id and id <> job_set and parent_id is null;
    return found;
end $$;

-- Who changed what. A row with a `job_id` is one job's part in a change. `tenant` is the actor's, or empty for an operator.
create table "oarlock".audit_entry (
    id bigint generated always as identity primary key,
    at double precision not null,
    actor text not null,
    tenant text collate "C" not null,
    job_id bigint,
    action text not null
);
create index audit_entry_by_job on "oarlock".audit_entry (job_id, id);
create index audit_entry_by_tenant on "oarlock".audit_entry (tenant, id) where job_id is null;

-- Forms that have been sent, and sessions that have been signed out.
create table "oarlock".spent_token (id text collate "C" primary key, expires_at double precision not null, outcome text);
create index spent_token_by_expiry on "oarlock".spent_token (expires_at);

-- A function's text is parsed in each session that calls it, and these have backslashes in their literals.
alter function "oarlock".append_list set standard_conforming_strings = on;
alter function "oarlock".checked_name set standard_conforming_strings = on;
alter function "oarlock".enqueue_many set standard_conforming_strings = on;
alter function "oarlock".with_declaration set standard_conforming_strings = on;

commit;

insert into oarlock.awaited overriding system value select ('(16,18)'::oarlock.awaited).*;
insert into oarlock.checkpoint overriding system value select ('(16,5c43cd9d0adb3c014f9d7ce845a81cb2,gather,null,4,1798678326.611713,)'::oarlock.checkpoint).*;
insert into oarlock.checkpoint overriding system value select ('(16,create,step,"""ACCOUNT""",2,1798678326.602268,)'::oarlock.checkpoint).*;
insert into oarlock.checkpoint overriding system value select ('(16,import,spawn,"[18,true]",3,1798678326.608588,)'::oarlock.checkpoint).*;
insert into oarlock.checkpoint overriding system value select ('(17,before,step,"""BEFORE THE NAP""",2,1798678326.605115,)'::oarlock.checkpoint).*;
insert into oarlock.checkpoint overriding system value select ('(17,nap,sleep,1798681926.609877,3,1798678326.610441,)'::oarlock.checkpoint).*;
insert into oarlock.hint overriding system value select ('(4,1798765056,limit,daily)'::oarlock.hint).*;
insert into oarlock.hint overriding system value select ('(7,1798765056,limit,daily)'::oarlock.hint).*;
insert into oarlock.hint overriding system value select ('(9,1798678326.719089,key,overtaken)'::oarlock.hint).*;
insert into oarlock.history overriding system value select ('(1,0,1798678326.534458,1798678326.534458,1798678326.613223,1,1,0,1798678326.599315,1799283126.613223,completed,default,do,acme,"{""name"":""completed"",""items"":null,""breaks"":null}","""COMPLETED""",,,,"{""attempts"":3,""delay"":3600.0,""backoff"":""fixed"",""factor"":2.0,""max_delay"":21600.0,""jitter"":0.1}",,,,,,,)'::oarlock.history).*;
insert into oarlock.history overriding system value select ('(2,0,1798678326.538055,1798678326.538055,1798678326.613223,1,1,0,1798678326.599315,1885078326.613223,completed,default,do,"","{""name"":""throttled"",""items"":null,""breaks"":null}","""THROTTLED""",,,86400000,"{""attempts"":3,""delay"":3600.0,""backoff"":""fixed"",""factor"":2.0,""max_delay"":21600.0,""jitter"":0.1}",,throttled,,,,,)'::oarlock.history).*;
insert into oarlock.history overriding system value select ('(3,0,1798678326.53913,1798678326.53913,1798678326.543164,0,0,0,,1799283126.543164,cancelled,default,do,"","{""name"":""cancelled"",""items"":null,""breaks"":null}",,requested,,,"{""attempts"":3,""delay"":3600.0,""backoff"":""fixed"",""factor"":2.0,""max_delay"":21600.0,""jitter"":0.1}",,,,,,,)'::oarlock.history).*;
insert into oarlock.history overriding system value select ('(4,0,1798678326.545926,1798678326.545926,1798678326.618453,1,1,0,1798678326.599315,,failed,default,do,"","{""name"":""failed"",""items"":null,""breaks"":""for good""}",,permanent,,,"{""attempts"":3,""delay"":3600.0,""backoff"":""fixed"",""factor"":2.0,""max_delay"":21600.0,""jitter"":0.1}",dead,,,,,"{""copy_id"":19}","Fail: broken")'::oarlock.history).*;
insert into oarlock.history overriding system value select ('(10,0,1798678326.549136,1798678326.549136,1798678326.60499,1,1,0,1798678326.584463,,failed,default,do,"","{""name"":""line 1"",""items"":null,""breaks"":""for good""}",,permanent,,,"{""attempts"":3,""delay"":3600.0,""backoff"":""fixed"",""factor"":2.0,""max_delay"":21600.0,""jitter"":0.1}",,,a0556d22805915c9914282c3e13d6bce,"{""limits"":[{""name"":""line"",""ordered"":true}]}",,,"Fail: broken")'::oarlock.history).*;
insert into oarlock.history overriding system value select ('(12,0,1798678326.551657,1798678326.551657,1798678326.613223,1,1,0,1798678326.584463,1799283126.613223,completed,default,do,"","{""name"":""daily 1"",""items"":null,""breaks"":null}","""DAILY 1""",,,,"{""attempts"":3,""delay"":3600.0,""backoff"":""fixed"",""factor"":2.0,""max_delay"":21600.0,""jitter"":0.1}",,,88a237c6d5c7304253e9f21f9299778a,"{""limits"":[{""name"":""daily"",""rate"":100,""per"":1.0}]}",,,)'::oarlock.history).*;
insert into oarlock.history overriding system value select ('(15,0,1798678326.555135,1798678326.555135,1798678326.613223,1,1,0,1798678326.599315,,completed,default,do,"","{""name"":""paid""}","""PAID""",,,,"{""attempts"":3,""delay"":3600.0,""backoff"":""fixed"",""factor"":2.0,""max_delay"":21600.0,""jitter"":0.1}",,,,,14,"{""workflow_step"":""paid""}",)'::oarlock.history).*;
insert into oarlock.job overriding system value select ('(5,0,1798682082.1556416,1798678326.546724,1,1,0,0,f,f,,1798678326.599315,scheduled,default,do,"","{""name"":""retrying"",""items"":null,""breaks"":""for now""}",,,,,"{""attempts"":3,""delay"":3600.0,""backoff"":""fixed"",""factor"":2.0,""max_delay"":21600.0,""jitter"":0.1}",,,,,,,"ValueError: broken",,f)'::oarlock.job).*;
insert into oarlock.job overriding system value select ('(6,0,1798681926.547021,1798678326.547021,0,0,0,0,f,f,,,scheduled,default,do,"","{""name"":""delayed"",""items"":null,""breaks"":null}",,,,,"{""attempts"":3,""delay"":3600.0,""backoff"":""fixed"",""factor"":2.0,""max_delay"":21600.0,""jitter"":0.1}",,,,,,,,,)'::oarlock.job).*;
insert into oarlock.job overriding system value select ('(7,0,1798678326.547416,1798678326.547416,0,0,0,0,f,f,,,ready,paused,do,"","{""name"":""expiring"",""items"":null,""breaks"":null}",,1798681926.547416,,,,,,,,,,,,)'::oarlock.job).*;
insert into oarlock.job overriding system value select ('(8,0,1798678326.54787,1798678326.54787,0,0,0,0,f,f,,,ready,paused,do,"","{""name"":""paused"",""items"":null,""breaks"":null}",,,,,,,,,,,,,,)'::oarlock.job).*;
insert into oarlock.job overriding system value select ('(9,0,1798681926.548251,1798678326.548251,0,0,0,0,f,f,,,scheduled,default,do,"","{""name"":""debounced"",""items"":[1],""breaks"":null}",,,,,"{""attempts"":3,""delay"":3600.0,""backoff"":""fixed"",""factor"":2.0,""max_delay"":21600.0,""jitter"":0.1}",,debounced,,,,,,items,)'::oarlock.job).*;
insert into oarlock.job overriding system value select ('(11,-5,1798678326.551132,1798678326.551132,0,0,0,0,f,f,,,ready,default,do,"","{""name"":""line 2"",""items"":null,""breaks"":null}",,,,,"{""attempts"":3,""delay"":3600.0,""backoff"":""fixed"",""factor"":2.0,""max_delay"":21600.0,""jitter"":0.1}",,,*c4082619085e36a5da7f6c281e41528c,"{""limits"":[{""name"":""line"",""ordered"":true}],""group"":""g"",""labels"":[""x""]}",,,,,)'::oarlock.job).*;
insert into oarlock.job overriding system value select ('(13,0,1798678326.552111,1798678326.552111,0,0,0,0,f,f,,,ready,default,do,"","{""name"":""daily 2"",""items"":null,""breaks"":null}",,,,,"{""attempts"":3,""delay"":3600.0,""backoff"":""fixed"",""factor"":2.0,""max_delay"":21600.0,""jitter"":0.1}",,,88a237c6d5c7304253e9f21f9299778a,"{""limits"":[{""name"":""daily"",""rate"":100,""per"":1.0}]}",,,,,)'::oarlock.job).*;
insert into oarlock.job overriding system value select ('(14,0,1798678326.553172,1798678326.553172,1,1,0,0,f,t,,1798678326.553996,blocked,oarlock.workflows,oarlock.workflow,"","{""name"":""order"",""steps"":[{""name"":""paid"",""spec"":{""task"":""do""},""args"":{""name"":""paid""}},{""name"":""packed"",""spec"":{""task"":""do"",""delay"":3600.0},""args"":{""name"":""packed""},""after"":[""paid""]},{""name"":""total"",""spec"":{""task"":""sum_up""},""after"":[""packed""]}]}",steps,,,,,,,63c1948d1c61fefc9811282f437c08ec,"{""workflow"":true}",,,,,)'::oarlock.job).*;
insert into oarlock.job overriding system value select ('(16,0,1798678326.556474,1798678326.556474,1,0,0,0,f,t,,1798678326.599315,blocked,default,onboard,"",{},children,,,,"{""attempts"":3,""delay"":3600.0,""backoff"":""fixed"",""factor"":2.0,""max_delay"":21600.0,""jitter"":0.1}",,,,,,,,,f)'::oarlock.job).*;
insert into oarlock.job overriding system value select ('(17,0,1798681926.6203222,1798678326.55849,1,0,0,0,f,t,,1798678326.599315,scheduled,default,nap,"",{},,,,,"{""attempts"":3,""delay"":3600.0,""backoff"":""fixed"",""factor"":2.0,""max_delay"":21600.0,""jitter"":0.1}",,,,,,,,,f)'::oarlock.job).*;
insert into oarlock.job overriding system value select ('(18,0,1798681926.606909,1798678326.606909,0,0,0,0,f,f,,,scheduled,default,do,"","{""name"":""child""}",,,,,"{""attempts"":3,""delay"":3600.0,""backoff"":""fixed"",""factor"":2.0,""max_delay"":21600.0,""jitter"":0.1}",,,,,16,,,,)'::oarlock.job).*;
insert into oarlock.job overriding system value select ('(19,0,1798678326.619939,1798678326.619939,0,0,0,0,f,f,,,ready,dead,do,"","{""name"":""failed"",""items"":null,""breaks"":""for good""}",,,,,,,,b891fb30e6a1687ba4fe61bd6e974929,"{""labels"":[""oarlock.dead_letter""]}",,"{""dead_letter_of"":4,""source_queue"":""default""}",,,)'::oarlock.job).*;
insert into oarlock.job overriding system value select ('(20,0,1798681926.627097,1798678326.627097,0,0,0,0,f,f,,,scheduled,default,do,"","{""name"":""packed"",""_context"":{""paid"":""PAID""}}",,,,,"{""attempts"":3,""delay"":3600.0,""backoff"":""fixed"",""factor"":2.0,""max_delay"":21600.0,""jitter"":0.1}",,,,,14,"{""workflow_step"":""packed""}",,,)'::oarlock.job).*;
insert into oarlock.job overriding system value select ('(21,0,1798678326.708957,1798678326.708957,1,1,0,0,f,f,2,1798678326.715244,running,last,do,"","{""name"":""running"",""items"":null,""breaks"":null}",,,,,,,,8d368b24a51e94039cb95c2b1270d438,"{""limits"":[{""name"":""one"",""concurrency"":1}]}",,,,,)'::oarlock.job).*;
insert into oarlock.job overriding system value select ('(22,0,1798678326.712415,1798678326.712415,1,1,0,0,f,f,2,1798678326.718016,running,last,do,"","{""name"":""overtaken"",""items"":null,""breaks"":null}",,,,,,,overtaken,,,,,,,)'::oarlock.job).*;
insert into oarlock.job overriding system value select ('(23,0,1798678326.719089,1798678326.719089,0,0,0,0,f,f,,,blocked,default,do,"","{""name"":""successor"",""items"":null,""breaks"":null}",key,,,,"{""attempts"":3,""delay"":3600.0,""backoff"":""fixed"",""factor"":2.0,""max_delay"":21600.0,""jitter"":0.1}",,overtaken,,,,,,,)'::oarlock.job).*;
insert into oarlock.job overriding system value select ('(24,0,1798678326.721352,1798678326.721352,0,0,0,0,f,f,,,ready,default,do,"","{""name"":""limited"",""items"":null,""breaks"":null}",,,,,"{""attempts"":3,""delay"":3600.0,""backoff"":""fixed"",""factor"":2.0,""max_delay"":21600.0,""jitter"":0.1}",,,f56278002fcf4540143fae977a519c76,"{""limits"":[{""name"":""one"",""concurrency"":1}]}",,,,,)'::oarlock.job).*;
insert into oarlock.job overriding system value select ('(25,0,1798678326.721955,1798678326.721955,0,0,0,0,f,f,,,ready,default,do,"","{""name"":""by SQL""}",,,,,"{""attempts"":3,""delay"":3600.0,""backoff"":""fixed"",""factor"":2.0,""max_delay"":21600.0,""jitter"":0.1}",,,8f53875703c95cae5343e5c5332847e6,"{""group"":""g""}",,,,,)'::oarlock.job).*;
insert into oarlock.job overriding system value select ('(26,0,1798678326.725818,1798678326.725818,0,0,0,0,f,f,,,ready,default,do,"","{""name"":""ready"",""items"":null,""breaks"":null}",,,,,"{""attempts"":3,""delay"":3600.0,""backoff"":""fixed"",""factor"":2.0,""max_delay"":21600.0,""jitter"":0.1}",,,,,,,,,)'::oarlock.job).*;
insert into oarlock.job_error overriding system value select ('(4,1,1,1798678326.618067,Fail,broken,Traceback)'::oarlock.job_error).*;
insert into oarlock.job_error overriding system value select ('(5,1,1,1798678326.618196,ValueError,broken,Traceback)'::oarlock.job_error).*;
insert into oarlock.job_error overriding system value select ('(10,1,1,1798678326.604331,Fail,broken,Traceback)'::oarlock.job_error).*;
insert into oarlock.job_key overriding system value select ('("",key,debounced,9,)'::oarlock.job_key).*;
insert into oarlock.job_key overriding system value select ('("",key,overtaken,23,)'::oarlock.job_key).*;
insert into oarlock.job_key overriding system value select ('("",throttle,throttled,2,1885078326.538055)'::oarlock.job_key).*;
insert into oarlock.job_key overriding system value select ('(acme,idempotency,once,1,)'::oarlock.job_key).*;
insert into oarlock.lane overriding system value select ('(*c4082619085e36a5da7f6c281e41528c,-5,1798678326.551132,default,do,"",g,line,"{""limits"":[{""name"":""line"",""ordered"":true}],""group"":""g"",""labels"":[""x""]}",1798678326.551132,11,1798678326.63449,1798678326.634489)'::oarlock.lane).*;
insert into oarlock.lane overriding system value select ('(88a237c6d5c7304253e9f21f9299778a,0,1798678326.552111,default,do,"","",daily,"{""limits"":[{""name"":""daily"",""rate"":100,""per"":1.0}]}",1798678326.552111,13,1798678326.584466,1798678326.584463)'::oarlock.lane).*;
insert into oarlock.lane overriding system value select ('(8f53875703c95cae5343e5c5332847e6,0,1798678326.721955,default,do,"",g,,"{""group"":""g""}",1798678326.721955,25,1798678326.721955,1798678326.721955)'::oarlock.lane).*;
insert into oarlock.lane overriding system value select ('(b891fb30e6a1687ba4fe61bd6e974929,0,1798678326.619939,dead,do,"","",,"{""labels"":[""oarlock.dead_letter""]}",1798678326.619939,19,1798678326.619939,1798678326.619939)'::oarlock.lane).*;
insert into oarlock.lane overriding system value select ('(f56278002fcf4540143fae977a519c76,0,1798678326.721352,default,do,"","",,"{""limits"":[{""name"":""one"",""concurrency"":1}]}",1798678326.721352,24,1798678326.721352,1798678326.721352)'::oarlock.lane).*;
insert into oarlock.lease overriding system value select ('(2,worker,0.5,1798678326.714052,1798678326.714052,"{""host"":""gone"",""pid"":1,""queues"":null,""tasks"":[""do""],""concurrency"":2,""signatures"":{},""key_ids"":[]}",2)'::oarlock.lease).*;
insert into oarlock.limiter overriding system value select ('(daily,"{""per"": 1.0, ""name"": ""daily"", ""rate"": 100}","{""per"": 86400.0, ""rate"": 1}","[[1798678656,1]]",3,0,1798678326.613223,1798765056,0,0,,,0,f)'::oarlock.limiter).*;
insert into oarlock.limiter overriding system value select ('(line,"{""name"": ""line"", ""ordered"": true}",,,2,0,1798678326.634489,1798678326.634489,-5,1798678326.551132,10,767,0,f)'::oarlock.limiter).*;
insert into oarlock.limiter overriding system value select ('(one,"{""name"": ""one"", ""concurrency"": 1}",,,0,1,1798678326.715244,1798678326.715244,,,,,0,f)'::oarlock.limiter).*;
insert into oarlock.line overriding system value select ('(line,10,742)'::oarlock.line).*;
insert into oarlock.line overriding system value select ('(line,11,743)'::oarlock.line).*;
insert into oarlock.pause overriding system value select ('(paused,"",,f)'::oarlock.pause).*;
insert into oarlock.queue overriding system value select ('(default,,,,,"{""attempts"":3,""delay"":3600.0,""backoff"":""fixed"",""factor"":2.0,""max_delay"":21600.0,""jitter"":0.1}",)'::oarlock.queue).*;
insert into oarlock.rollup overriding system value select ('(60,"",1798678320,default,4,2,1,1,9,0.42807531356811523,0.06485700607299805,0.026795891999427113,0.012813360999643919)'::oarlock.rollup).*;
insert into oarlock.rollup overriding system value select ('(60,acme,1798678320,default,1,0,0,0,1,0.06485700607299805,0.06485700607299805,3.3770999834814575e-05,3.3770999834814575e-05)'::oarlock.rollup).*;
insert into oarlock.rollup overriding system value select ('(900,"",1798677900,default,4,2,1,1,9,0.42807531356811523,0.06485700607299805,0.026795891999427113,0.012813360999643919)'::oarlock.rollup).*;
insert into oarlock.rollup overriding system value select ('(900,acme,1798677900,default,1,0,0,0,1,0.06485700607299805,0.06485700607299805,3.3770999834814575e-05,3.3770999834814575e-05)'::oarlock.rollup).*;
insert into oarlock.rollup overriding system value select ('(7200,"",1798675200,default,4,2,1,1,9,0.42807531356811523,0.06485700607299805,0.026795891999427113,0.012813360999643919)'::oarlock.rollup).*;
insert into oarlock.rollup overriding system value select ('(7200,acme,1798675200,default,1,0,0,0,1,0.06485700607299805,0.06485700607299805,3.3770999834814575e-05,3.3770999834814575e-05)'::oarlock.rollup).*;
insert into oarlock.schedule overriding system value select ('(1,1798678326.532992,1798681920,1798681920,0,,,,0,,f,,"",,"",daily,"52 10 * * *",Asia/Tokyo,{},"{""task"":""do""}","{""name"":""scheduled""}")'::oarlock.schedule).*;
insert into oarlock.signal overriding system value select ('(16,1,1798678326.557419,early,1)'::oarlock.signal).*;
insert into oarlock.subscription overriding system value select ('(joined,do,"{""priority"":7}")'::oarlock.subscription).*;
insert into oarlock.total overriding system value select ('(default,cancelled,1,1798678326.707181)'::oarlock.total).*;
insert into oarlock.total overriding system value select ('(default,completed,4,1798678326.707181)'::oarlock.total).*;
insert into oarlock.total overriding system value select ('(default,delay:0.05,5,1798678326.707181)'::oarlock.total).*;
insert into oarlock.total overriding system value select ('(default,delay:0.1,4,1798678326.707181)'::oarlock.total).*;
insert into oarlock.total overriding system value select ('(default,delay_sum,0.42807531356811523,1798678326.707181)'::oarlock.total).*;
insert into oarlock.total overriding system value select ('(default,duration:0.005,7,1798678326.707181)'::oarlock.total).*;
insert into oarlock.total overriding system value select ('(default,duration:0.025,2,1798678326.707181)'::oarlock.total).*;
insert into oarlock.total overriding system value select ('(default,duration_sum,0.026795891999427113,1798678326.707181)'::oarlock.total).*;
insert into oarlock.total overriding system value select ('(default,failed,2,1798678326.707181)'::oarlock.total).*;
insert into oarlock.total overriding system value select ('(default,retried,1,1798678326.707181)'::oarlock.total).*;
insert into oarlock.workflow_step overriding system value select ('(14,15,15,1798678326.55581,1798678326.628801,1,t,paid,completed,,"""PAID""",,2423629970)'::oarlock.workflow_step).*;
insert into oarlock.workflow_step overriding system value select ('(14,20,20,1798678326.628801,,1,t,packed,running,,,,2423629970)'::oarlock.workflow_step).*;
select setval('oarlock.ended_rung_at', 1798678326616648);
select setval('oarlock.hint_id_seq', 9);
select setval('oarlock.job_id', 26);
select setval('oarlock.lease_id_seq', 2);
select setval('oarlock.schedule_id_seq', 1);
select setval('oarlock.signal_id_seq', 1);
select setval('oarlock.tally_id_seq', 4);
select setval('oarlock.work_rung_at', 1798678326725198);
