-- Oarlock's tables and indexes, as the migrations leave them. No database is built from this file.
-- It is for reading, and `oarlock doctor` compares a database with it. A test holds it equal to the migrations.
--
-- Times are seconds since 1970, by the database's clock. JSON is kept as text, so that it comes back as it was
-- written. An empty `tenant` is no tenant. There are no foreign keys: they would share-lock the busiest rows.
--
-- SQLite has the same tables, each named with a prefix, as in `oarlock_job`. What it lacks is marked
-- "PostgreSQL only". It also has `placed`, which holds its enqueue trigger's variables, and `signal_by_job`.
--
-- drift.py reads this file, so keep each column on a line of its own, with its type as PostgreSQL spells it.


-- Jobs

create sequence job_id;

-- Unfinished jobs. Claims never read `history`, so its size does not slow them.
create table job (
    id bigint not null default nextval('job_id'),
    rank bigint not null,  -- the priority negated, so that one ascending index gives the order of claims
    run_at double precision not null,
    created_at double precision not null,
    claim integer not null default 0,  -- how often it has been claimed. Every write by a worker is fenced by it
    attempts integer not null default 0,
    crashes integer not null default 0,
    lone_crashes smallint not null default 0,  -- those in a process of its own, which no other job can have caused
    cancelling boolean not null default false,
    suspended boolean not null default false,  -- it is part of the way through its steps, and cannot be replaced
    lease bigint,  -- set while it runs
    started_at double precision,
    state text collate "C" not null,  -- scheduled, ready, blocked or running
    queue text collate "C" not null,
    task text collate "C" not null,
    tenant text collate "C" not null,
    args text not null,
    blocked_on text,  -- key, cancel, children, steps, signal:NAME, or for a job set open or members
    expires_at double precision,
    timeout double precision,
    retention double precision,
    retry text,  -- its policy, as in model/retry.py
    dead_letter text,  -- the queue that gets a copy if it fails
    key text collate "C",
    lane text collate "C",  -- null for a plain job
    flow text,  -- its limits, group and labels: `Flow` in model/limits.py
    parent_id bigint,  -- the job that spawned it, its workflow or its job set
    meta text,  -- model/job_meta.py lists the fields
    last_error text,
    append text,  -- the list argument that its last enqueue appended to
    handed_back boolean,  -- its last claim ended in a release, so a successor does not supersede it
    primary key (id)
) with (
    autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 10000,
    autovacuum_vacuum_cost_delay = 1, autovacuum_vacuum_cost_limit = 2000,
    -- Truncation takes an exclusive lock, and skipping index clean-up leaves claims to step over the dead.
    vacuum_truncate = false, vacuum_index_cleanup = on
);
create index job_ready on job (queue, task, rank, run_at, id) where state = 'ready' and lane is null;
create index job_in_lane on job (lane, rank, run_at, id) where state = 'ready' and lane is not null;
create index job_scheduled on job (run_at) where state = 'scheduled';
create index job_blocked on job (queue) where state = 'blocked';
create index job_running on job (lease) where state = 'running';
create index job_cancelling on job (lease) where cancelling;
create index job_expiring on job (expires_at) where expires_at is not null and lease is null;
create index job_by_key on job (key, tenant) where key is not null;
create index job_by_parent on job (parent_id, id) where parent_id is not null;
create index job_by_tenant on job (tenant, id) where tenant <> '';
create index job_workflows on job (id) where task = 'oarlock.workflow';
create index job_troubled on job (id) where last_error is not null or substr(meta, 1, 17) = '{"dead_letter_of"';

-- Jobs that have ended. A retry moves one back to `job`.
create table history (
    id bigint not null,
    rank bigint not null,
    run_at double precision not null,
    created_at double precision not null,
    finished_at double precision not null,
    claim integer not null,
    attempts integer not null,
    crashes integer not null,
    started_at double precision,
    delete_at double precision,  -- null for a failed job, and for a child while its parent's record is kept
    state text collate "C" not null,  -- completed, failed or cancelled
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
    last_error text,
    primary key (id)
) with (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);
create index history_to_delete on history (delete_at) where delete_at is not null;
create index history_unsuccessful on history (state, id) where state <> 'completed';
create index history_by_key on history (key, tenant) where key is not null;
create index history_by_parent on history (parent_id, id) where parent_id is not null;
create index history_by_tenant on history (tenant, id) where tenant <> '';
create index history_workflows on history (id) where task = 'oarlock.workflow';

-- The error of each attempt that had one.
create table job_error (
    job_id bigint not null,
    claim integer not null,
    attempt integer not null,
    at double precision not null,
    type text not null,
    message text not null,
    traceback text,
    primary key (job_id, claim)
);

-- The latest progress, apart from `job` so that reporting it rewrites no index there.
create table job_progress (
    job_id bigint not null,
    value text not null,
    primary key (job_id)
) with (fillfactor = 50);

-- The keys in use. Producers of one key take turns on its row, and so never lock a running job.
create table job_key (
    tenant text collate "C" not null,
    kind text collate "C" not null,  -- key, throttle or idempotency
    key text collate "C" not null,
    job_id bigint,
    expires_at double precision,  -- the end of a throttle's period
    primary key (key, kind, tenant)
) with (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);
create index job_key_by_job on job_key (job_id) where kind <> 'key';


-- Workers

-- One row for each worker process, and for each lease taken over HTTP.
create table lease (
    id bigint not null generated always as identity,
    kind text not null,  -- worker or remote
    period double precision not null,
    started_at double precision not null,
    renewed_at double precision not null,
    about text,  -- its host, queues and tasks: `About` in store/jobs/leases.py
    schema_version integer,  -- null for a worker of the first release, which a trigger turns away
    primary key (id)
) with (fillfactor = 50, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);

-- Notes of what to look at again, and timers. store/fetching/maintenance.py has a handler for each kind.
create table hint (
    id bigint not null generated always as identity,
    at double precision not null,
    kind text not null,
    subject text not null,
    primary key (id)
) with (
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000,
    vacuum_truncate = false, vacuum_index_cleanup = on
);
create index hint_due on hint (at);

-- When each topic was last notified. A sequence is visible at once, and takes no lock.
create sequence work_rung_at;
create sequence ended_rung_at;


-- Flow control

-- Markers, each of which says that a lane may have ready jobs. A lane may have several until a claim merges them.
-- Like `limiter` it has no unique index, which would visit every version of a row that an old snapshot keeps.
create table lane (
    id text collate "C" not null,
    rank bigint not null,  -- with `run_at` and `job_id`, where the lane's jobs begin
    turn_at double precision not null,  -- its place among the lanes that wait for one limit
    queue text collate "C" not null,
    task text collate "C" not null,
    tenant text collate "C" not null,
    group_name text collate "C" not null,
    gate text collate "C",  -- the full limit that has closed it, or empty while it rests. Null if it is open
    flow text,
    run_at double precision not null default 0,  -- PostgreSQL only
    job_id bigint not null default 0,
    opened_at double precision not null default 0,
    merged_at double precision not null default 0  -- PostgreSQL only. Markers older than this are already merged
) with (
    autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 2000,
    vacuum_truncate = false, vacuum_index_cleanup = on
);
alter table lane replica identity full;
create index lane_by_id on lane (id, opened_at);  -- PostgreSQL only
create index lane_by_task on lane (queue, task, rank, opened_at) where gate is null;
create index lane_by_group on lane (queue, rank, group_name, opened_at desc) where gate is null;
create index lane_gated on lane (gate, rank, turn_at, job_id) where gate is not null;

-- The limits in use, or that an operator has set.
create table limiter (
    id text collate "C" not null,  -- its name, after its tenant unless it is shared
    bound text,  -- as jobs last declared it
    override text,  -- as an operator set it
    starts text,  -- recent starts under its rate, as pairs of a time and a cost
    version bigint not null default 0,  -- PostgreSQL only. Puts the live version of the row first in the index
    running bigint not null default 0,  -- the cost of its running jobs
    changed_at double precision not null default 0,
    idle_at double precision not null default 0,  -- when its last start leaves the rate's window
    waiting_rank bigint,  -- null if no lane is closed on it, and then a finish has none to open
    waiting_turn double precision default 0,  -- PostgreSQL only. With `waiting_rank`, where its closed lanes begin
    line_floor bigint,  -- PostgreSQL only. The last known head of its line
    line_horizon bigint,  -- PostgreSQL only. A job below that head has joined in this transaction or a later one
    paused_until double precision not null default 0,
    has_costs boolean not null default false
) with (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 2000);
alter table limiter replica identity full;
create index limiter_by_id on limiter (id, version desc);  -- PostgreSQL only

-- The unfinished jobs of each ordered limit, and the failed ones that hold it up. The lowest id goes next.
create table line (
    limit_id text collate "C" not null,
    job_id bigint not null,
    joined_in bigint default pg_current_xact_id()::text::bigint,  -- PostgreSQL only
    primary key (limit_id, job_id)
) with (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 5000);
create index line_by_joining on line (limit_id, joined_in, job_id) where joined_in is not null;  -- PostgreSQL only

-- The defaults for a queue's new jobs. A queue needs no row to exist.
create table queue (
    name text collate "C" not null,
    priority integer,
    expires double precision,
    timeout double precision,
    retention double precision,
    retry text,
    dead_letter text,
    primary key (name)
);

-- An empty queue stands for all queues, and an empty tenant for all tenants.
create table pause (
    queue text collate "C" not null,
    tenant text collate "C" not null,
    until double precision,  -- a hint deletes the row then
    by_tenant boolean not null default false,  -- the tenant made the pause itself
    primary key (queue, tenant)
);


-- What applications have declared

-- A row is locked while its jobs are enqueued, and `due_at` moves on in the same transaction.
create table schedule (
    id bigint not null generated always as identity,
    created_at double precision not null,
    due_at double precision,  -- the first occurrence not yet dealt with
    wake_at double precision,  -- when to look at it, or null while it is paused
    missed_until double precision not null,  -- occurrences up to this time count as missed
    last_due_at double precision,
    last_filed_at double precision,
    last_job_id bigint,
    skipped bigint not null,
    declared_at double precision,  -- when a worker last declared it, if it comes from code
    paused boolean not null,
    fingerprint text,  -- of that declaration
    replaced text not null,  -- the fingerprints of the versions that it replaced
    error text,
    tenant text collate "C" not null,
    name text collate "C" not null,
    rule text not null,
    tz text not null,
    policy text not null,
    spec text not null,  -- its jobs' task and options: `Spec` in model/records.py
    args text not null,
    primary key (id),
    unique (name, tenant)
) with (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);
create index schedule_waking on schedule (wake_at) where wake_at is not null;
create index schedule_by_tenant on schedule (tenant, id) where tenant <> '';

-- The tasks that an event enqueues.
create table subscription (
    event text collate "C" not null,
    task text collate "C" not null,
    options text not null,
    primary key (event, task)
);

-- Each published version of a task, for producers that lack its code. model/declarations/ explains the columns.
create table declaration (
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

-- The arguments that readers must hide.
create table secret_argument (
    task text collate "C" not null,
    name text collate "C" not null,
    primary key (task, name)
);


-- Workflows and durable tasks

-- A declared workflow's steps that are no longer pending, written under the lock on the workflow's job.
create table workflow_step (
    workflow_id bigint not null,
    first_job bigint,  -- the step's jobs are the workflow's children with ids from this to `last_job`
    last_job bigint,
    started_at double precision,
    finished_at double precision,
    jobs integer not null,
    halts boolean not null,  -- whether its failure stops the workflow
    name text collate "C" not null,
    state text not null,
    error text,
    result text,
    shared_context text,  -- one copy of the context, for all the jobs of a wide fan-out
    revision bigint not null default 0,  -- lets a process read only what has changed: see store/workflows/runs.py
    primary key (workflow_id, name)
);
create index workflow_step_by_revision on workflow_step (workflow_id, revision);
create index workflow_step_running on workflow_step (workflow_id) where state = 'running';

-- What a durable task has done so far. store/workflows/checkpoints.py has the kinds.
create table checkpoint (
    job_id bigint not null,
    name text collate "C" not null,
    kind text not null,
    value text not null,
    position integer,  -- the order in which they were saved
    saved_at double precision,
    undo text,  -- pending or done, if the step can be undone
    primary key (job_id, name)
);

-- Signals that have not been consumed.
create table signal (
    job_id bigint not null,
    id bigint not null generated always as identity,
    at double precision not null,
    name text collate "C" not null,
    value text not null,
    primary key (job_id, name, id)
);

-- The unfinished jobs that a suspended job gathers.
create table awaited (
    job_id bigint not null,
    awaited_id bigint not null,
    primary key (job_id, awaited_id)
);

-- What tasks have written to their streams.
create table stream_value (
    job_id bigint not null,
    position bigint not null,
    run integer not null,  -- goes up where the task began to repeat its work
    checkpoint_position integer not null default 0,  -- how far the task had come
    value text not null,
    primary key (job_id, position)
);


-- Counts

-- Counts on their way to `rollup` and `total`. Ending a job appends here, and so waits for no shared row.
create table tally (
    id bigint not null generated always as identity,
    at double precision not null,
    counts text not null,
    primary key (id)
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false);

-- For charts: what became of jobs in the `span` seconds from `at`. Here an empty tenant stands for all.
create table rollup (
    span integer not null,
    tenant text collate "C" not null,
    at bigint not null,
    queue text collate "C" not null,
    completed bigint not null,
    failed bigint not null,
    cancelled bigint not null,
    retried bigint not null,
    timed bigint not null,  -- how many attempts the sums are of
    delay_sum double precision not null,
    delay_max double precision not null,
    duration_sum double precision not null,
    duration_max double precision not null,
    primary key (span, tenant, at, queue)
) with (fillfactor = 70, autovacuum_vacuum_scale_factor = 0.05, autovacuum_vacuum_threshold = 1000);
create index rollup_by_age on rollup (span, at);

-- For Prometheus: counters that only grow.
create table total (
    queue text collate "C" not null,
    measure text collate "C" not null,
    value double precision not null,
    changed_at double precision not null,
    primary key (queue, measure)
) with (fillfactor = 50, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);


-- The server

-- The keys that sign tokens, kept here so that every server accepts every other's.
create table server_secret (
    name text collate "C" not null,
    value text not null,
    primary key (name)
);

-- Who changed what.
create table audit_entry (
    id bigint not null generated always as identity,
    at double precision not null,
    actor text not null,
    tenant text collate "C" not null,  -- the actor's
    job_id bigint,  -- set on a row that is one job's part in a change
    action text not null,
    primary key (id)
);
create index audit_entry_by_job on audit_entry (job_id, id);
create index audit_entry_by_tenant on audit_entry (tenant, id) where job_id is null;

-- Forms that have been sent, and sessions that have been signed out.
create table spent_token (
    id text collate "C" not null,
    expires_at double precision not null,
    outcome text,
    primary key (id)
);
create index spent_token_by_expiry on spent_token (expires_at);


-- Migrations and imports

create table migration (
    version integer not null,
    oldest_reader integer not null,  -- the oldest version whose processes can still use the schema
    applied_at timestamp with time zone not null default now(),
    primary key (version)
);

-- What was brought in from another queue. A row outlives its job, so that a repeated import brings nothing twice.
create table imported (
    origin text collate "C" not null,
    name text collate "C" not null,
    version text not null,  -- changes when the original does
    job_id bigint,
    primary key (origin, name)
);
