-- store/postgres/schema.sql shows the tables as these changes leave them, and explains each.
-- No row of `job`, `lane` or `line` is rewritten, so a large backlog does not make producers wait.

-- All at once and `job` first: a reader that held `job` while it waited for `lane` would make every try fail.
lock table {job}, {history}, {lane}, {limiter}, {limit_lane}, {line}, {lease}, {pause};

alter table {job} add append text, add handed_back boolean;
drop index {job_running_in_lane};

-- The defaults turn each lane's row into a marker that covers all of the lane's jobs.
alter table {lane}
    drop constraint lane_pkey, drop labels,
    add run_at double precision not null default 0, add job_id bigint not null default 0,
    add opened_at double precision not null default 0, add merged_at double precision not null default 0,
    replica identity full;
drop index {lane_open}, {lane_gated};
create index lane_gated on {lane} (gate, rank, turn_at, job_id) where gate is not null;
create index lane_by_id on {lane} (id, opened_at);
create index lane_by_task on {lane} (queue, task, rank, opened_at) where gate is null;
create index lane_by_group on {lane} (queue, rank, group_name, opened_at desc) where gate is null;
-- Opens the lanes that version 1 had set aside for a moment.
insert into {hint} (at, kind, subject) select {now}, 'limit', '' where exists (select from {lane} where gate = '');

-- Any limit may have closed lanes behind it, hence the defaults of `waiting_rank` and `waiting_turn`.
alter table {limiter} rename declared to bound;
alter table {limiter}
    drop constraint limiter_pkey, drop lap_lane, drop lap_concurrency,
    add version bigint not null default 0, add running bigint not null default 0,
    add changed_at double precision not null default 0, add idle_at double precision not null default 0,
    add waiting_rank bigint default -2147483648, add waiting_turn double precision default 0,
    add line_floor bigint, add line_horizon bigint,
    add paused_until double precision not null default 0, add has_costs boolean not null default false,
    replica identity full, reset (fillfactor);
alter table {limiter} alter waiting_rank drop default;
create index limiter_by_id on {limiter} (id, version desc);
update {limiter} set running = used.jobs
from (
    select limit_id, count(*) as jobs from {job} j join {limit_lane} using (lane) where j.state = 'running' group by 1
) used
where id = used.limit_id;
drop table {limit_lane};

alter table {line} add joined_in bigint;
alter table {line} alter joined_in set default pg_current_xact_id()::text::bigint;
create index line_by_joining on {line} (limit_id, joined_in, job_id) where joined_in is not null;

alter table {lease} add schema_version integer;
alter table {pause} add until double precision, add by_tenant boolean not null default false;

create or replace view {any_job} as
select
    j.id, j.task, j.queue, j.tenant,
    case when j.lane is not null and j.state = 'ready'
        and (select gate <> '' from {lane} where id = j.lane order by opened_at desc limit 1)
        then 'blocked' else j.state end as state,
    j.state as stored_state,
    case when j.lane is not null and j.state = 'ready' then (
        select 'limit:' || nullif(substr(gate, strpos(gate, chr(31)) + 1), '') from {lane}
        where id = j.lane order by opened_at desc limit 1
    ) else j.blocked_on end collate "default" as blocked_on,
    cast(null as text) as reason, j.cancelling, j.args, cast(null as text) as result, j.rank, j.attempts,
    j.crashes, j.last_error, j.retry, j.timeout, j.key, j.flow, j.parent_id, j.lease, j.meta, j.created_at,
    j.run_at, j.expires_at, j.started_at, cast(null as double precision) as finished_at
from {job} j
union all
select
    id, task, queue, tenant, state, state, cast(null as text), reason, false, args, result, rank, attempts,
    crashes, last_error, retry, timeout, key, flow, parent_id, cast(null as bigint), meta, created_at,
    run_at, cast(null as double precision), started_at, finished_at
from {history};

-- `draft` and `put_keyed` stay: an enqueue that is waiting for this migration's locks is still running them.
drop function {claim}, {claim_lap}, {claim_header}, {survey};
drop type {stream};
