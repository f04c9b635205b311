-- The rules of keys, for Python and SQL producers alike. The PostgreSQL twin is `put_keyed`.
-- The first migration explains the view `put`, whose body this is, and the table `placed`.

-- Whether an append lost the waiting job's items, or left them encrypted in a job that is not. The caller undoes it.
alter table {placed} add drops_items integer;

drop trigger {put_job};
create trigger {put_job} instead of insert on {put}
begin
    delete from {placed};
    insert into {placed} (id, created, accepted, behind)
    select
        coalesce(remembered, holder), coalesce(remembered, holder) is null,
        remembered is null and (holder is null or coalesce(new.on_conflict, 'skip') <> 'skip'), underway is not null
    from (
        select remembered, underway, coalesce(waiting, case
            when coalesce(new.on_conflict, 'skip') = 'skip' and new.key_while is not 'waiting' then underway
        end) as holder
        from (select
            (
                select job_id from (
                    select job_id from {job_key}
                    where key = new.idempotency_key and kind = 'idempotency' and tenant = new.tenant
                    union all
                    select job_id from {job_key}
                    where new.throttle and key = new.key and kind = 'throttle' and tenant = new.tenant
                        and expires_at > new.created_at
                )
                where exists (select 1 from {job} where id = job_id) or exists (select 1 from {history} where id = job_id)
            ) as remembered,
            (
                select id from {job} indexed by {job_by_key}
                where key = new.key and tenant = new.tenant and (lease is not null or (suspended and not cancelling))
            ) as underway,
            (
                select id from {job} indexed by {job_by_key}
                where key = new.key and tenant = new.tenant and lease is null and not suspended and not cancelling
                order by blocked_on is 'key' desc, id desc
            ) as waiting
        )
    );

    insert into {job} (
        rank, run_at, created_at, state, queue, task, tenant, args, blocked_on, expires_at,
        timeout, retention, retry, dead_letter, key, append, lane, flow, parent_id, meta
    )
    select
        new.rank, new.run_at, new.created_at,
        case
            when behind or new.blocked_on is not null then 'blocked'
            when new.run_at > new.created_at then 'scheduled' else 'ready'
        end,
        new.queue, new.task, new.tenant, new.args, case when behind then 'key' else new.blocked_on end,
        new.expires_at, new.timeout, new.retention, new.retry, new.dead_letter, new.key, new.append, new.lane,
        new.flow, new.parent_id, new.meta
    from {placed} where created;
    update {placed} set id = last_insert_rowid() where created;
    insert into {hint} (at, kind, subject)
    select new.created_at, 'key', new.tenant || char(31) || new.key from {placed} where created and behind;

    update {placed} set drops_items = (
        select meta like '%"encrypted":"%'
                and (append is not new.append or coalesce(new.meta, '') not like '%"encrypted":"%')
            or not exists (select 1 from json_each(new.args) where key = new.append and type = 'array')
                and exists (select 1 from json_each(args) where key = new.append and type = 'array' and value <> '[]')
        from {job} where id = {placed}.id
    ) where accepted and not created and new.append is not null;

    -- A replacement. What earlier attempts saved belongs to the old arguments.
    delete from {checkpoint} where job_id = (select id from {placed} where accepted and not created);
    delete from {workflow_step} where workflow_id = (select id from {placed} where accepted and not created);
    insert into {hint} (at, kind, subject)
    select new.created_at, 'limit', limit_id from {line_of_replaced} where flow is not new.flow;
    delete from {line} where job_id = (select id from {placed})
        and limit_id = (select limit_id from {line_of_replaced} where flow is not new.flow);
    update {job} set
        rank = new.rank, queue = new.queue, task = new.task, expires_at = new.expires_at, timeout = new.timeout,
        retention = new.retention, retry = new.retry, dead_letter = new.dead_letter, lane = new.lane,
        append = new.append, flow = new.flow, meta = new.meta,
        attempts = 0, crashes = 0, lone_crashes = 0, last_error = null,
        run_at = min(
            case when new.on_conflict = 'preserve_run_at' and attempts = 0 then run_at else new.run_at end,
            coalesce(created_at + new.max_wait, 9e999)
        ),
        args = coalesce((
            -- Joined as text, which keeps every number and string as it was written.
            select json_set(new.args, later.fullkey, json(case
                when later.value = '[]' then earlier.value
                else substr(earlier.value, 1, length(earlier.value) - 1) || ',' || substr(later.value, 2)
            end))
            from json_each(args) earlier, json_each(new.args) later
            where new.append is not null and earlier.key = new.append and later.key = new.append
                and earlier.type = 'array' and later.type = 'array' and earlier.value <> '[]'
        ), new.args)
    where id = (select id from {placed} where accepted and not created);
    update {job} set state = case when run_at > new.created_at then 'scheduled' else 'ready' end
    where id = (select id from {placed} where accepted and not created) and blocked_on is null;

    insert into {line} (limit_id, job_id)
    select new.line, id from {placed} where accepted and new.line is not null on conflict do nothing;
    insert into {announce} select id from {placed} where accepted and new.lane is not null;
    insert into {job_key} (tenant, kind, key, job_id, expires_at)
    select new.tenant, 'throttle', new.key, id, new.created_at + new.throttle from {placed}
    where accepted and new.throttle
    union all
    select new.tenant, 'idempotency', new.idempotency_key, id, null from {placed}
    where new.idempotency_key is not null
    on conflict do update set job_id = excluded.job_id, expires_at = excluded.expires_at;
end;
