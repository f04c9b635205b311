create table {schedule} (
    id integer primary key autoincrement,
    created_at real not null,
    due_at real,
    wake_at real,
    missed_until real not null,
    last_due_at real,
    last_filed_at real,
    last_job_id integer,
    skipped integer not null,
    declared_at real,
    paused integer not null,
    fingerprint text,
    replaced text not null,
    error text,
    tenant text not null,
    name text not null,
    rule text not null,
    tz text not null,
    policy text not null,
    spec text not null,
    args text not null,
    unique (name, tenant)
);
create index {schedule_waking} on {schedule} (wake_at) where wake_at is not null;
create index {schedule_by_tenant} on {schedule} (tenant, id) where tenant <> '';
