-- The same tables as in PostgreSQL's file of this name, which explains them.

create index {job_workflows} on {job} (id) where task = 'oarlock.workflow';
create index {history_workflows} on {history} (id) where task = 'oarlock.workflow';

create table {workflow_step} (
    workflow_id integer not null,
    first_job integer,
    last_job integer,
    started_at real,
    finished_at real,
    jobs integer not null,
    halts integer not null,
    name text not null,
    state text not null,
    error text,
    result text,
    shared_context text,
    primary key (workflow_id, name)
);

create table {checkpoint} (
    job_id integer not null,
    name text not null,
    kind text not null,
    value text not null,
    primary key (job_id, name)
);

create table {signal} (
    id integer primary key,
    job_id integer not null,
    at real not null,
    name text not null,
    value text not null
);
create index {signal_by_job} on {signal} (job_id, name);

create table {awaited} (
    job_id integer not null,
    awaited_id integer not null,
    primary key (job_id, awaited_id)
) without rowid;
