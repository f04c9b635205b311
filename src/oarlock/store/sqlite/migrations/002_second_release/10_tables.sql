-- The same model as PostgreSQL's, which docs/architecture.md explains. With one writer at a time, a lane and
-- a limit each have exactly one row. Tables are copied and not altered, because renaming or dropping a column
-- fails on any broken view of the application's.

alter table {job} add append text;
alter table {job} add handed_back integer;
drop index {job_running_in_lane};
delete from {job_key} where kind = 'key';

create temporary table {old_lane} as select * from {lane};
drop table {lane};
create table {lane} (
    id text primary key,
    rank integer not null,
    turn_at real not null,
    opened_at real not null,
    queue text not null,
    task text not null,
    tenant text not null,
    group_name text not null,
    gate text,
    flow text,
    job_id integer not null default 0
);
create index {lane_by_task} on {lane} (queue, task, rank, opened_at) where gate is null;
create index {lane_by_group} on {lane} (queue, rank, group_name, opened_at) where gate is null;
create index {lane_gated} on {lane} (gate, rank, turn_at, job_id) where gate is not null;
insert into {lane} select id, rank, turn_at, turn_at, queue, task, tenant, group_name, nullif(gate, ''), flow, 0 from {old_lane};
drop table {old_lane};

create temporary table {old_limiter} as select * from {limiter};
drop table {limiter};
create table {limiter} (
    id text primary key,
    bound text,
    override text,
    starts text,
    running integer not null default 0,
    changed_at real not null default 0,
    idle_at real not null default 0,
    -- The best of ranks if a lane may be closed on this limit, or else null.
    waiting_rank integer,
    paused_until real not null default 0,
    has_costs integer not null default 0
) without rowid;
insert into {limiter} (id, bound, override, starts, running, waiting_rank)
select id, declared, override, starts, coalesce(jobs, 0), -2147483648 from {old_limiter} left join (
    select limit_id, count(*) as jobs from {job} join {limit_lane} using (lane) where state = 'running' group by 1
) on limit_id = id;
drop table {old_limiter};
-- Clears `waiting_rank` where nothing waits.
insert into {hint} (at, kind, subject) select {now}, 'limit', id from {limiter};

alter table {lease} add schema_version integer;
alter table {pause} add until real;
alter table {pause} add by_tenant integer not null default 0;
