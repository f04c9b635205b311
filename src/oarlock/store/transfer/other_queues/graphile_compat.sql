-- graphile-worker's SQL interface, over Oarlock's tables. `{graphile}` is the schema that it goes in.
-- The script can be run again. importers/graphile.py maps existing jobs in the same way.

do $$ begin
    if to_regnamespace('{graphile}') is null then create schema {graphile}; end if;
    if to_regtype('{graphile}.job_spec') is null then
        create type {graphile}.job_spec as (
            identifier text, payload json, queue_name text, run_at timestamptz, max_attempts smallint,
            job_key text, priority smallint, flags text[]
        );
    end if;
end $$;

-- The Node library reads this as it starts, and then leaves the schema alone. A newer one that tries
-- to migrate cannot write here, and so cannot replace these functions.
create or replace view {graphile}.migrations as
select 20 as id, cast(null as timestamptz) as ts, false as breaking;

-- Fields that Oarlock has no column for are kept in the job's `meta`. It is edited as text, not as jsonb,
-- because other statements match its first key by prefix.
create or replace function {graphile}._notes(meta text) returns json language sql immutable
as $$ select cast(substring(meta from '"graphile":([{]"revision":[^{}]*[}])') as json) $$;

create or replace function {graphile}._revised(meta text, revisions integer, wrapped boolean default null)
returns text language sql stable as $$
    select case
        when old is not null then replace(meta, '"graphile":' || old::text, new)
        when coalesce(meta, '{}') = '{}' then '{' || new || '}'
        else left(meta, -1) || ',' || new || '}'
    end
    from (select {graphile}._notes(meta) as old) earlier, format(
        '"graphile":{"revision":%s,"updated_at":%s,"wrapped":%s}',
        coalesce((old ->> 'revision')::integer, 0) + revisions, round({now}::numeric, 6),
        coalesce(wrapped, (old ->> 'wrapped')::boolean, false)::text
    ) new
$$;

create or replace function {graphile}._max_attempts(retry text) returns smallint language sql immutable
as $$ select least(coalesce((retry::json ->> 'attempts')::integer, 25), 32767)::smallint $$;

-- A key that is too long or has control characters is replaced by its digest, as `name_or_digest` does in
-- Python.
create or replace function {graphile}._key(job_key text) returns text language sql stable as $$
    select case
        when job_key ~ E'^\\s*$|[\\x01-\\x1f\\x7f-\\x9f]' or octet_length(job_key) > 1024
        then 'sha256:' || encode(sha256(convert_to(job_key, 'utf8')), 'hex') else job_key
    end
$$;

-- The jobs that this interface sees. One that is suspended part-way counts as locked, and one that waits
-- to be cancelled is already gone: it must not absorb a new job with its key.
-- The functions look jobs up by id. Their other conditions are spelled so that no index can serve them,
-- since a plan made while the tables were empty would then read every job with a key, or every failed one.
create or replace view {graphile}._jobs as
select * from (
    select
        id, task, queue, tenant, args, rank, run_at, attempts, retry, last_error, created_at, started_at, key,
        flow, meta, parent_id, claim, lease, lease is not null or suspended as locked,
        cast(null as double precision) as failed_at, state
    from {job}
    where blocked_on is distinct from 'cancel'
    union all
    select
        id, task, queue, tenant, args, rank, run_at, attempts, retry, last_error, created_at, started_at, key,
        flow, meta, parent_id, claim, cast(null as bigint), false, finished_at, state
    from {history}
    where state || '' = 'failed' and not coalesce(meta like '{"replay_id":%', false)
) unfinished
where tenant || '' = '' and task <> 'oarlock.workflow';

create or replace view {graphile}._described as
select
    id, task, greatest(-32768, least(rank, 32767))::smallint as priority, to_timestamp(run_at) as run_at,
    case when strpos(flow, '"name":' || to_json('queue:' || queue)::text) > 0 then queue end as queue_name,
    case when ({graphile}._notes(meta) ->> 'wrapped')::boolean and args like '{"payload":%'
        then left(substr(args, 12), -1) else args end as payload,
    least(greatest(attempts, case when failed_at is not null then {graphile}._max_attempts(retry) end), 32767)::smallint
        as attempts,
    {graphile}._max_attempts(retry) as max_attempts,
    -- Oarlock puts the exception's class before its message, and graphile-worker does not.
    case when strpos(last_error, ': ') > 0 then coalesce((
        select message from {job_error} where job_id = _jobs.id and type || ': ' || message = last_error limit 1
    ), last_error) else last_error end as last_error,
    to_timestamp(created_at) as created_at,
    to_timestamp(greatest(created_at, failed_at, ({graphile}._notes(meta) ->> 'updated_at')::double precision))
        as updated_at,
    key, case when locked then to_timestamp(started_at) end as locked_at,
    case when locked then concat('oarlock-', lease) end as locked_by,
    coalesce(({graphile}._notes(meta) ->> 'revision')::integer, 0) as revision,
    (select jsonb_object_agg(flag, true) from json_array_elements_text(flow::json -> 'labels') flag) as flags,
    not locked and failed_at is null as is_available, state
from {graphile}._jobs;

create or replace view {graphile}.jobs as
select
    id, queue_name collate "default", task collate "default" as task_identifier, priority, run_at, attempts,
    max_attempts, last_error, created_at, updated_at, key collate "default", locked_at, locked_by, revision, flags
from {graphile}._described
where state <> 'completed';  -- which lets an index pass over most of the history

create or replace view {graphile}._rows as
select
    id, cast(null as integer) as job_queue_id, cast(null as integer) as task_id, payload::json, priority, run_at,
    attempts, max_attempts, last_error, created_at, updated_at, key, locked_at, locked_by, revision, flags,
    is_available
from {graphile}._described;

-- The type of those rows, under the name that callers' declarations use.
create or replace view {graphile}._private_jobs as
select whole.* from {graphile}.jobs, lateral (select * from {graphile}._rows where id = jobs.id offset 0) whole;

create or replace function {graphile}._check(holds boolean, complaint text) returns void language plpgsql as $$
begin
    if not holds then
        raise exception '%', complaint using errcode = 'check_violation';
    end if;
end $$;

create or replace function {graphile}._spec(given {graphile}.job_spec) returns {spec} language plpgsql as $$
begin
    if given.identifier is null then
        raise exception 'identifier cannot be null' using errcode = 'not_null_violation';
    end if;
    perform
        {graphile}._check(length(given.identifier) <= 128, 'identifier is longer than 128 characters'),
        {graphile}._check(length(given.queue_name) <= 128, 'queue_name is longer than 128 characters'),
        {graphile}._check(length(given.job_key) between 1 and 512, 'job_key must be 1 to 512 characters'),
        {graphile}._check(given.max_attempts >= 1, 'max_attempts must be at least 1');
    return {spec_from_json}(json_build_object(
        'task', given.identifier,
        'queue', given.queue_name,
        'limits', case when given.queue_name is not null then
            json_build_array(json_build_object('name', 'queue:' || given.queue_name, 'concurrency', 1)) end,
        'run_at', case when given.run_at is not null then
            greatest(to_timestamp(0), least(given.run_at, to_timestamp(253370764799))) end,
        'priority', -coalesce(given.priority::integer, 0),
        'retry', json_build_object(
            'attempts', coalesce(given.max_attempts, 25), 'delay', exp(1::double precision),
            'factor', exp(1::double precision), 'max_delay', exp(10::double precision), 'jitter', 0),
        'key', {graphile}._key(given.job_key),
        'labels', nullif(given.flags, '{}')
    ));
end $$;

-- The unfinished and failed jobs that have a key.
create or replace function {graphile}._holders(held text) returns bigint[] language plpgsql {pinned_plans} as $$
begin
    return array(
        select id from {job} where key = held and tenant = ''
        union all
        select id from {history} where key = held and tenant = '' and state || '' = 'failed');
end $$;

-- Takes a key as every producer does, and locks its jobs. Gives their ids.
create or replace function {graphile}._hold_key(held text) returns bigint[] language plpgsql {pinned_plans} as $$
declare
    s {spec};
    ids bigint[];
begin
    s.key := held;
    perform {lock_keys}(array[s]);
    ids := {graphile}._holders(held);
    perform from {job} where id = any(ids) for update;
    perform from {history} where id = any(ids) for update;
    return ids;
end $$;

-- Lets a job that waits behind the key go, or clears the key away if no job holds it.
create or replace function {graphile}._hint_key(held text) returns void language sql
as $$ insert into {hint} (at, kind, subject) values ({now}, 'key', chr(31) || held) $$;

-- A job that has started carries on, but loses its key and its remaining attempts.
create or replace function {graphile}._disown_running(held text) returns setof bigint
language plpgsql {pinned_plans} as $$
begin
    return query
    update {job}
    set key = null, attempts = greatest(attempts, {graphile}._max_attempts(retry)), meta = {graphile}._revised(meta, 0)
    where key = held and tenant = '' and (lease is not null or suspended)
    returning id;
    if found then
        perform {graphile}._hint_key(held);
    end if;
end $$;

create or replace function {graphile}._add(s {spec}, payload json, mode text) returns {graphile}._private_jobs
language plpgsql {pinned_plans} as $$
declare
    wrapped boolean := coalesce(json_typeof(payload) <> 'object', false);
    holders bigint[];
    holder {graphile}._jobs;
    job_id bigint;
    added {graphile}._private_jobs;
begin
    if s.key is not null then
        holders := {graphile}._hold_key(s.key);
    end if;
    if holders <> '{}' then
        if mode <> 'unsafe_dedupe' then
            perform {graphile}._disown_running(s.key);
            update {history} set key = null where id = any(holders) and state || '' = 'failed';
            s.on_conflict := mode;
        end if;
        select * into holder from {graphile}._jobs where id = any(holders) and coalesce(key, '') = s.key
        order by failed_at is not null, id desc limit 1;
    end if;

    if holder.id is not null and mode = 'unsafe_dedupe' then
        job_id := holder.id;
        update {job} set meta = {graphile}._revised(meta, 1) where id = job_id;
        if not found then
            update {history} set meta = {graphile}._revised(meta, 1) where id = job_id;
            perform {graphile}._hint_key(s.key);
        end if;
    else
        if holder.id is not null or wrapped then
            s.meta := {graphile}._revised(
                '{"graphile":' || {graphile}._notes(holder.meta) || '}', (holder.id is not null)::integer, wrapped);
        end if;
        if wrapped and ({graphile}._notes(holder.meta) ->> 'wrapped')::boolean then
            s.append := 'payload';
        end if;
        job_id := ({put}(
            s, {checked_args}(case when wrapped then '{"payload":' || payload::text || '}' else payload::text end),
            {wakes}()
        )).id;
    end if;
    select * into added from {graphile}._rows where id = job_id;
    return added;
end $$;

create or replace function {graphile}.add_job(
    identifier text, payload json default null, queue_name text default null, run_at timestamptz default null,
    max_attempts integer default null, job_key text default null, priority integer default null,
    flags text[] default null, job_key_mode text default 'replace'
) returns {graphile}._private_jobs language plpgsql as $$
begin
    if job_key is not null and job_key_mode not in ('replace', 'preserve_run_at', 'unsafe_dedupe') then
        raise exception 'job_key_mode must be replace, preserve_run_at or unsafe_dedupe' using errcode = 'GWBKM';
    end if;
    return {graphile}._add(
        {graphile}._spec(row(
            identifier, payload, queue_name, run_at, max_attempts::smallint, job_key, priority::smallint, flags)),
        payload, coalesce(job_key_mode, 'replace'));
end $$;

create or replace function {graphile}.add_jobs(
    specs {graphile}.job_spec[], job_key_preserve_run_at boolean default false
) returns setof {graphile}._private_jobs language plpgsql as $$
declare
    given {graphile}.job_spec;
begin
    if (select count(job_key) > count(distinct job_key) from unnest(specs)) then
        raise exception 'two of the jobs have the same job_key' using errcode = 'cardinality_violation';
    end if;
    -- All keys are locked first and in sorted order, so that two batches cannot deadlock.
    perform {lock_keys}(array(select {graphile}._spec(each) from unnest(specs) each where job_key is not null));
    foreach given in array coalesce(specs, '{}') loop
        return next {graphile}._add(
            {graphile}._spec(given), given.payload,
            case when job_key_preserve_run_at then 'preserve_run_at' else 'replace' end);
    end loop;
end $$;

-- Locks those of the jobs that no worker has, and gives their ids. Keys come first, as for a producer.
create or replace function {graphile}._lock_idle(ids bigint[]) returns bigint[] language plpgsql {pinned_plans} as $$
declare
    taken bigint[];
begin
    perform {lock_keys}(array(
        select json_populate_record(null::{spec}, json_build_object('key', key))
        from {graphile}._jobs where id = any(ids) and coalesce(key, '') <> '' and not locked));
    perform {graphile}._hint_key(key) from {graphile}._jobs where id = any(ids) and coalesce(key, '') <> '' and not locked;
    -- A job that stopped running since the lock was taken is idle but not locked, so a worker could claim it
    -- again.
    taken := array(select id from {job} where id = any(ids) and lease is null order by id for update);
    taken := taken || array(select id from {history} where id = any(ids) order by id for update);
    return array(select id from {graphile}._jobs where id = any(taken) and not locked);
end $$;

-- Ends jobs that are locked and not running, failed ones included. It leaves the same hints as
-- store/jobs/finalize.py.
create or replace function {graphile}._end(
    ids bigint[], final_state text, why text, error text, is_news boolean default true
) returns void language plpgsql {pinned_plans} as $$
declare
    j {graphile}._jobs;
    line_id text;
begin
    insert into {tally} (at, counts)
    select {now}, json_build_array(json_build_array('', queue, final_state, count(*)))::text
    from {graphile}._jobs where id = any(ids) and failed_at is null and is_news group by queue;
    for j in select * from {graphile}._jobs where id = any(ids) loop
        if j.failed_at is null then
            perform {archive}(
                array[j.id], jsonb_build_object(j.id, j.claim), '{}', final_state, why, false, {wakes}());
        end if;
        update {history} set
            state = final_state, reason = why, last_error = coalesce(error, last_error), finished_at = {now},
            result = case when final_state = 'completed' then 'null' end,
            delete_at = case when final_state <> 'failed' and parent_id is null
                then {now} + coalesce(retention, 604800) end
        where id = j.id;
        line_id := (
            select name from json_to_recordset(j.flow::json -> 'limits') as (name text, ordered boolean)
            where ordered and final_state <> 'failed');
        delete from {line} where limit_id = line_id and job_id = j.id;
        insert into {hint} (at, kind, subject)
        select {now}, kind, subject from (values
            ('limit', line_id), ('child_ended', j.parent_id::text), ('key', chr(31) || j.key),
            ('dead_letter', case when final_state = 'failed' and j.failed_at is null and is_news then j.id::text end),
            ('cancel_children', case when final_state = 'cancelled' and j.claim > 0 then j.id::text end)
        ) notes (kind, subject)
        where subject is not null;
    end loop;
    perform {ring}('work') where {wakes}();
end $$;

create or replace function {graphile}.remove_job(job_key text) returns {graphile}._private_jobs
language plpgsql strict {pinned_plans} as $$
declare
    held text := {graphile}._key(job_key);
    removed {graphile}._private_jobs;
    holders bigint[];
    running bigint[];
begin
    -- A key that nothing holds is not taken, so that removing it writes nothing.
    if {graphile}._holders(held) = '{}' then
        return null;
    end if;
    holders := {graphile}._hold_key(held);
    perform {graphile}._hint_key(held);
    running := array(select {graphile}._disown_running(held));
    holders := array(select id from {graphile}._jobs where id = any(holders) and not locked);
    select * into removed from {graphile}._rows where id = any(holders) order by id + 0 desc limit 1;
    if found then
        perform {graphile}._end(holders, 'cancelled', 'requested', null);
    else
        select * into removed from {graphile}._rows where id = running[1];
    end if;
    return removed;
end $$;

create or replace function {graphile}.complete_jobs(job_ids bigint[]) returns setof {graphile}._private_jobs
language plpgsql {pinned_plans} as $$
declare
    ids bigint[] := {graphile}._lock_idle(job_ids);
begin
    return query select * from {graphile}._rows where id = any(ids);
    perform {graphile}._end(ids, 'completed', null, null);
end $$;

create or replace function {graphile}.permanently_fail_jobs(job_ids bigint[], error_message text default null)
returns setof {graphile}._private_jobs language plpgsql {pinned_plans} as $$
declare
    ids bigint[] := {graphile}._lock_idle(job_ids);
begin
    perform {graphile}._end(ids, 'failed', 'permanent', coalesce(error_message, 'Manually marked as failed'));
    return query select * from {graphile}._rows where id = any(ids);
end $$;

-- Puts a failed job back among the waiting ones. If another has taken its key meanwhile, it does without.
create or replace function {graphile}._revive(job_id bigint) returns void language plpgsql {pinned_plans} as $$
begin
    with gone as (delete from {history} where id = job_id returning *)
    insert into {job}
    select revived.* from gone, jsonb_populate_record(null::{job}, to_jsonb(gone) || jsonb_build_object(
        'state', 'ready', 'lone_crashes', 0, 'crashes', 0, 'cancelling', false, 'suspended', false,
        'key', case when not exists (
            select from {job} where key = gone.key and tenant = '' and blocked_on is distinct from 'cancel'
        ) then gone.key end
    )) revived;
end $$;

create or replace function {graphile}.reschedule_jobs(
    job_ids bigint[], run_at timestamptz default null, priority integer default null,
    attempts integer default null, max_attempts integer default null
) returns setof {graphile}._private_jobs language plpgsql {pinned_plans} as $$
declare
    ids bigint[] := {graphile}._lock_idle(job_ids);
    due double precision := date_part('epoch', run_at);
    new_rank bigint := priority::smallint;
    given_attempts integer := attempts::smallint;
    given_most integer := max_attempts::smallint;
    was {graphile}._described;
    used integer;
    most integer;
    ready_lane text;
begin
    for was in select * from {graphile}._described where id = any(ids) loop
        used := coalesce(given_attempts, was.attempts);
        most := coalesce(given_most, was.max_attempts);
        perform {graphile}._check(most >= 1, 'max_attempts must be at least 1');
        if not was.is_available then
            perform {graphile}._revive(was.id);
        end if;
        update {job} j set
            run_at = greatest(0, least(coalesce(due, j.run_at), 253370764799)), rank = coalesce(new_rank, j.rank),
            attempts = used, meta = {graphile}._revised(j.meta, 0),
            retry = (coalesce(j.retry, '{}')::jsonb || jsonb_build_object('attempts', most))::text,
            state = case
                when j.state = 'blocked' then j.state when coalesce(due, j.run_at) > {now} then 'scheduled' else 'ready'
            end
        where j.id = was.id
        returning case when j.state = 'ready' then j.lane end into ready_lane;
        if used >= most then
            perform {graphile}._end(array[was.id], 'failed', 'exhausted', null, is_news => was.is_available);
        elsif ready_lane is not null then
            insert into {hint} (at, kind, subject) values ({now}, 'lane', ready_lane);
        end if;
    end loop;
    perform {ring}('work') where {wakes}();
    return query select * from {graphile}._rows j where j.id = any(ids);
end $$;

-- `oarlock compat` looks for this name to tell that the schema holds this interface.
create or replace view {graphile}._oarlock as select cast('{schema}' as text) as schema;
