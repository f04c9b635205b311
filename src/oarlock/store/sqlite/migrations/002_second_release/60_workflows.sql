-- Durable tasks, streams and job sets.

alter table {checkpoint} add position integer;
alter table {checkpoint} add saved_at real;
alter table {checkpoint} add undo text;

alter table {workflow_step} add revision integer not null default 0;
create index {workflow_step_by_revision} on {workflow_step} (workflow_id, revision);
create index {workflow_step_running} on {workflow_step} (workflow_id) where state = 'running';

create table {stream_value} (
    job_id integer not null,
    position integer not null,
    run integer not null,
    -- How far its task had come: the last `position` given to a checkpoint.
    checkpoint_position integer not null default 0,
    value text not null,
    primary key (job_id, position)
);

create view {add_to_job_set} (job_set, job_id) as select null, null where false;

create trigger {add_member} instead of insert on {add_to_job_set}
begin
    select raise(abort, 'oarlock: the job set has ended, or does not exist') where not exists (
        select 1 from {job} where id = new.job_set and task = 'oarlock.job_set' and blocked_on in ('open', 'members')
    );
    update {job} set parent_id = new.job_set, meta = json_set(coalesce(meta, '{}'), '$.job_set', cast(new.job_set as integer))
    where id = new.job_id and id <> new.job_set and parent_id is null;
end;
