-- A declared workflow is a job that no worker claims: it is blocked while its children, the steps, run.
create index job_workflows on {job} (id) where task = 'oarlock.workflow';
create index history_workflows on {history} (id) where task = 'oarlock.workflow';

-- The steps that are no longer pending, written under the lock on the workflow's job.
-- A step's jobs are the workflow's children with ids from `first_job` to `last_job`.
create table {workflow_step} (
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
create table {checkpoint} (
    job_id bigint not null,
    name text collate "C" not null,
    kind text not null,
    value text not null,
    primary key (job_id, name)
);

-- Signals that have not been consumed.
create table {signal} (
    job_id bigint not null,
    id bigint generated always as identity,
    at double precision not null,
    name text collate "C" not null,
    value text not null,
    primary key (job_id, name, id)
);

-- The unfinished jobs that a suspended job gathers.
create table {awaited} (job_id bigint not null, awaited_id bigint not null, primary key (job_id, awaited_id));

-- Saves a checkpoint in one round trip, if the attempt still holds its job.
create function {save_checkpoint}(
    of_job bigint, of_claim integer, new_name text, new_kind text, new_value text
) returns boolean language plpgsql {pinned_plans} as $$
begin
    perform from {job} where id = of_job and claim = of_claim and lease is not null and not cancelling for update;
    if not found then
        return false;
    end if;
    insert into {checkpoint} (job_id, name, kind, value) values (of_job, new_name, new_kind, new_value)
    on conflict (job_id, name) do update set kind = new_kind, value = new_value;
    return true;
end $$;
