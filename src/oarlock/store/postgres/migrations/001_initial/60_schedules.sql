-- A schedule's row is locked while its jobs are filed, and `due_at` moves on in the same transaction.
create table {schedule} (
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
create index schedule_waking on {schedule} (wake_at) where wake_at is not null;
create index schedule_by_tenant on {schedule} (tenant, id) where tenant <> '';

-- A caller's open transaction may hold a key for long, and must not hold up other schedules.
create function {try_lock_keys}(specs text) returns boolean language plpgsql set lock_timeout = '2ms' as $$
begin
    perform {lock_keys}(array(select s from json_populate_recordset(null::{spec}, specs::json) s));
    return true;
exception when lock_not_available then
    return false;
end $$;
