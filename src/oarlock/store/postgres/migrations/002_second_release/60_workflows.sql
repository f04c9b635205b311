-- Durable tasks, streams and job sets.

alter table {checkpoint} add position integer;
alter table {checkpoint} add saved_at double precision;
alter table {checkpoint} add undo text;

alter table {workflow_step} add revision bigint not null default 0;
create index workflow_step_by_revision on {workflow_step} (workflow_id, revision);
create index workflow_step_running on {workflow_step} (workflow_id) where state = 'running';

create table {stream_value} (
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
create function {record_checkpoint}(
    of_job bigint, of_claim integer, new_name text, new_kind text, new_value text, new_position integer, new_undo text
) returns boolean language plpgsql {pinned_plans} as $$
begin
    perform from {job}
    where id = of_job and claim = of_claim and lease is not null and (not cancelling or new_undo is not null) for update;
    if not found then
        return false;
    end if;
    insert into {checkpoint} (job_id, name, kind, value, position, saved_at, undo)
    values (of_job, new_name, new_kind, new_value, new_position, {now}, new_undo)
    on conflict (job_id, name) do update
    set kind = new_kind, value = new_value, position = new_position, saved_at = {now}, undo = new_undo;
    return true;
end $$;

-- Makes an unfinished job a member of a set. Says whether it could: a job has only one parent or set.
create function {add_to_job_set}(job_set bigint, job_id bigint) returns boolean language plpgsql {pinned_plans} as $$
begin
    perform from {job} where id = job_set and task = 'oarlock.job_set' and blocked_on in ('open', 'members') for key share;
    perform {require}(found, format('job set %s has ended, or does not exist', job_set));
    update {job} set parent_id = job_set, meta = left(coalesce(meta, '{}'), -1)
        || case when meta is null then '' else ',' end || '"job_set":' || job_set || '}'
    where id = job_id and id <> job_set and parent_id is null;
    return found;
end $$;
