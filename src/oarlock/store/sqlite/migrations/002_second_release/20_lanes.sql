-- Inserting a job's id here opens its lane. Whatever makes a job in a lane ready must, or no claim finds the job.
create view {announce} (id) as select null where false;

create trigger {announce_job} instead of insert on {announce}
begin
    insert into {hint} (at, kind, subject)
    select {now}, 'lane', lane from {job} where id = new.id and state = 'ready' and flow glob '{"workflow":*';

    insert into {lane} (id, rank, turn_at, opened_at, queue, task, tenant, group_name, flow, job_id)
    select
        lane, rank, case when json_extract(flow, '$.group') is null then run_at else {now} end, {now},
        queue, task, tenant, coalesce(json_extract(flow, '$.group'), ''), flow, id
    from {job}
    where id = new.id and state = 'ready' and lane is not null and coalesce(flow, '') not glob '{"workflow":*'
    on conflict (id) do update set rank = min(rank, excluded.rank), gate = null
    where gate is not null or excluded.rank < rank;
end;
