-- Enqueueing from SQL. SQLite has no stored functions, so a producer inserts into this view.
-- It leaves out keys, limits, groups and labels, whose rules a trigger cannot apply.
create view {enqueue} (task, args, queue, priority, delay, timeout, expires, tenant, retention) as
select null, null, null, null, null, null, null, null, null where false;

create trigger {enqueue_job} instead of insert on {enqueue}
begin
    select raise(abort, 'oarlock: task, queue and tenant must be 1 to 255 bytes, not blank and free of control characters')
    from (select coalesce(new.task, '') as name union all select new.queue union all select new.tenant)
    where name is not null and (
        typeof(name) <> 'text' or trim(name) = '' or length(cast(name as blob)) > 255
        or instr(cast(name as blob), x'00') or name glob '*[' || char(1, 45, 31, 127, 45, 159) || ']*'
    );
    select raise(abort, 'oarlock: args exceed the limit of 1048576 bytes')
    where length(cast(new.args as blob)) > 1048576;
    select raise(abort, 'oarlock: args must be a JSON object')
    where new.args is not null and case
        when typeof(new.args) <> 'text' or instr(cast(new.args as blob), x'00') or not json_valid(new.args) then true
        else json_type(new.args) <> 'object'
    end;
    select raise(abort, 'oarlock: priority must be a whole number from -2147483648 to 2147483647')
    where typeof(new.priority) not in ('integer', 'null') or new.priority not between -2147483648 and 2147483647;
    select raise(abort, 'oarlock: delay, timeout, expires and retention must be seconds, up to 100 years')
    from (select new.delay as seconds union select new.timeout union select new.expires union select new.retention)
    where seconds not between 0 and 3153600000;
    select raise(abort, 'oarlock: timeout and expires must be longer than zero') where 0 in (new.timeout, new.expires);
    select raise(abort, 'oarlock: the job expires before it is due') where new.expires <= new.delay;

    insert into {job} (
        rank, run_at, created_at, state, queue, task, tenant, args, expires_at, timeout, retention, retry, dead_letter
    )
    select
        -coalesce(new.priority, q.priority, 0), now + coalesce(new.delay, 0), now,
        case when new.delay > 0 then 'scheduled' else 'ready' end,
        coalesce(new.queue, 'default'), new.task, coalesce(new.tenant, ''), coalesce(new.args, '{}'),
        now + coalesce(new.expires, coalesce(new.delay, 0) + q.expires),
        coalesce(new.timeout, q.timeout), coalesce(new.retention, q.retention), q.retry, q.dead_letter
    from {clock} left join {queue} q on q.name = coalesce(new.queue, 'default');
end;
