-- What the public view `enqueue` does once declarations are applied. It checks what Python checks, so that no
-- stored job can trouble a worker.

create view {enqueue_as_given} as select * from {enqueue};

create trigger {check_and_put} instead of insert on {enqueue_as_given}
begin
    select raise(abort, 'oarlock: args exceed the limit of 1048576 bytes')
    where length(cast(new.args as blob)) > 1048576;
    select raise(abort, 'oarlock: args and retry must be JSON objects, and limits and labels JSON arrays')
    from (
        select new.args as given, 'object' as kind union all select new.retry, 'object'
        union all select new.limits, 'array' union all select new.labels, 'array'
    )
    where given is not null and case
        when typeof(given) <> 'text' or instr(cast(given as blob), x'00') or not json_valid(given) then true
        else json_type(given) <> kind
    end;

    select raise(abort, 'oarlock: retry has an unknown field, or one out of range')
    from json_each(new.retry)
    where type <> 'null' and not case
        when key = 'backoff' then value in ('exponential', 'linear', 'fixed')
        when key = 'delay' and type = 'array' then json_array_length(value) between 1 and 100 and not exists (
            select 1 from json_each(new.retry, '$.delay') each
            where each.type not in ('integer', 'real') or each.value not between 0 and 3153600000
        )
        when key = 'attempts' then type = 'integer' and value between 1 and 2147483647
        when type not in ('integer', 'real') then false
        when key in ('delay', 'max_delay') then value between 0 and 3153600000
        when key = 'factor' then value between 1 and 1000
        else key = 'jitter' and value between 0 and 1
    end;
    select raise(abort, 'oarlock: a list of retry delays cannot be combined with backoff, factor or max_delay')
    where json_type(new.retry, '$.delay') = 'array' and (
        json_extract(new.retry, '$.backoff') <> 'exponential' or json_extract(new.retry, '$.factor') <> 2
        or json_extract(new.retry, '$.max_delay') <> 21600
    );
    select raise(abort, 'oarlock: a job can have at most 16 limits and 32 labels')
    where json_array_length(new.limits) > 16 or json_array_length(new.labels) > 32;
    select raise(abort, 'oarlock: each of the limits must be a JSON object, and each of the labels a string')
    where exists (select 1 from json_each(new.limits) where type <> 'object')
        or exists (select 1 from json_each(new.labels) where type <> 'text');
    select raise(abort, 'oarlock: one of the limits has an unknown field, or one out of range')
    from json_each(new.limits) bound, json_each(bound.value) field
    where field.type <> 'null' and not case
        when field.key in ('concurrency', 'rate') then field.type = 'integer' and field.value between 1 and 2147483647
        when field.key in ('ordered', 'shared') then field.value in (0, 1)
        when field.key = 'per' then field.type in ('integer', 'real') and field.value between 0.000001 and 3153600000
        when field.key = 'cost' then field.type in ('integer', 'real') and field.value between 0 and 2147483647
        when field.key = 'on_failure' then field.value in ('hold', 'continue')
        else field.key = 'name' and field.type = 'text'
    end;
    select case
        when count(distinct name) < count(name) then raise(abort, 'oarlock: two limits have the same name')
        when count(ordered) > 1 then raise(abort, 'oarlock: a job can have only one ordered limit')
        when max(coalesce(concurrency, rate, ordered) is null)
            then raise(abort, 'oarlock: limits need concurrency, rate or ordered')
        when max(per is not null and rate is null) then raise(abort, 'oarlock: one of the limits has per but no rate')
        when max(ordered and concurrency > 1) then raise(abort, 'oarlock: an ordered limit runs one job at a time')
        when max(ordered and cost <> 1) then raise(abort, 'oarlock: an ordered limit has no cost')
        when max(cost > concurrency or cost > rate) then raise(abort, 'oarlock: a job costs more than its limit can ever fit')
        when max(on_failure = 'continue' and ordered is null) then raise(abort, 'oarlock: on_failure needs an ordered limit')
    end
    from (
        select
            json_extract(value, '$.name') as name, json_extract(value, '$.concurrency') as concurrency,
            json_extract(value, '$.rate') as rate, json_extract(value, '$.per') as per,
            nullif(json_extract(value, '$.ordered'), 0) as ordered, json_extract(value, '$.cost') as cost,
            json_extract(value, '$.on_failure') as on_failure
        from json_each(new.limits)
    );

    select raise(abort, 'oarlock: task, queue, tenant, group, append, dead_letter, labels and the names of limits must be 1 to 255 bytes of UTF-8, and key and idempotency_key 1 to 1024, not blank and free of control characters')
    from (
        select coalesce(new.task, '') as name, 255 as most
        union all select new.queue, 255 union all select new.tenant, 255 union all select new."group", 255
        union all select new.append, 255 union all select new.dead_letter, 255
        union all select new.key, 1024 union all select new.idempotency_key, 1024
        union all select value, 255 from json_each(new.labels)
        union all select coalesce(json_extract(value, '$.name'), ''), 255 from json_each(new.limits)
    )
    where name is not null and case
        when typeof(name) <> 'text' or trim(name) = '' or length(cast(name as blob)) > most
            or instr(cast(name as blob), x'00') then true
        -- SQLite stores any bytes as text. Those that are not UTF-8 do not survive decoding.
        when name glob '*[^ -~]*' then name glob '*[' || char(1, 45, 31, 127, 45, 159) || ']*' or exists (
            with recursive place (n) as (select 1 union all select n + 1 from place where n < length(name))
            select 1 from place where char(unicode(substr(name, n, 1))) <> substr(name, n, 1)
        )
    end;

    select case
        when typeof(new.priority) not in ('integer', 'null') or new.priority not between -2147483648 and 2147483647
            then raise(abort, 'oarlock: priority must be a whole number from -2147483648 to 2147483647')
        when typeof(new.weight) not in ('integer', 'null') or new.weight not between 1 and 1000
            then raise(abort, 'oarlock: weight must be a whole number from 1 to 1000')
        when new.delay not between 0 and 3153600000 or new.retention not between 0 and 3153600000
            then raise(abort, 'oarlock: delay and retention must be seconds, up to 100 years')
        when new.timeout not between 0.000001 and 3153600000 or new.expires not between 0.000001 and 3153600000
            or new.debounce not between 0.000001 and 3153600000 or new.max_wait not between 0.000001 and 3153600000
            or new.throttle not between 0.000001 and 3153600000
            then raise(abort, 'oarlock: timeout, expires, debounce, max_wait and throttle must be seconds, above zero and up to 100 years')
        when new.run_at is not null and not (
            typeof(new.run_at) = 'text' and coalesce(strftime('%Y', new.run_at) between '1970' and '9998', false)
        ) then raise(abort, 'oarlock: run_at must be an ISO 8601 time in the years 1970 to 9998')
        when new.on_conflict not in ('skip', 'replace', 'preserve_run_at')
            then raise(abort, 'oarlock: on_conflict must be skip, replace or preserve_run_at')
        when new.key_while not in ('unfinished', 'waiting')
            then raise(abort, 'oarlock: key_while must be unfinished or waiting')
        when new.key is null and coalesce(new.on_conflict, new.key_while, new.append, new.debounce, new.throttle) is not null
            then raise(abort, 'oarlock: on_conflict, key_while, append, debounce and throttle have no meaning without key')
        when (new.delay is not null) + (new.run_at is not null) + (new.debounce is not null) > 1
            then raise(abort, 'oarlock: delay, run_at and debounce cannot be combined')
        when new.debounce and coalesce(new.throttle, new.on_conflict) is not null
            then raise(abort, 'oarlock: debounce cannot be combined with throttle or on_conflict')
        when new.max_wait and not coalesce(new.max_wait >= new.debounce, false)
            then raise(abort, 'oarlock: max_wait needs a shorter debounce')
        when new.append is not null and new.debounce is null and coalesce(new.on_conflict, 'skip') = 'skip'
            then raise(abort, 'oarlock: append needs debounce, replace or preserve_run_at')
        when new.key_while is not null and (new.debounce or new.on_conflict <> 'skip')
            then raise(abort, 'oarlock: key_while applies only to on_conflict skip')
        when new.weight and new."group" is null then raise(abort, 'oarlock: weight has no meaning without group')
        when new.dead_letter = coalesce(new.queue, 'default')
            then raise(abort, 'oarlock: dead_letter cannot be the job''s own queue')
        when new.expires <= coalesce(new.delay, new.debounce) then raise(abort, 'oarlock: the job expires before it is due')
    end;

    insert into {put} (
        rank, run_at, created_at, queue, task, tenant, args, expires_at, timeout, retention, retry, dead_letter,
        key, lane, flow, line, on_conflict, key_while, append, max_wait, throttle, idempotency_key
    )
    select
        -coalesce(new.priority, q.priority, 0), due, now, given.queue, new.task, tenant, coalesce(new.args, '{}'),
        coalesce(now + new.expires, max(due, now) + q.expires), coalesce(new.timeout, q.timeout),
        -- A throttled enqueue answers with this job, which must therefore outlast the period.
        coalesce(max(coalesce(new.retention, q.retention, 604800), new.throttle), new.retention, q.retention),
        coalesce(json_patch('{}', new.retry), q.retry), coalesce(new.dead_letter, q.dead_letter), new.key,
        -- SQLite has no hash function, and any text that tells lanes apart will do.
        given.queue || char(31) || new.task || char(31) || tenant || char(31) || flow, flow,
        (
            select case when tenant = '' or json_extract(value, '$.shared') then '' else tenant || char(31) end
                || json_extract(value, '$.name')
            from json_each(new.limits) where json_extract(value, '$.ordered')
        ),
        case when new.debounce then 'replace' else new.on_conflict end,
        new.key_while, new.append, new.max_wait, new.throttle, new.idempotency_key
    from (
        select
            now, coalesce(new.queue, 'default') as queue, coalesce(new.tenant, '') as tenant,
            coalesce(
                round((julianday(new.run_at) - 2440587.5) * 86400000) / 1000, now + coalesce(new.delay, new.debounce, 0)
            ) as due,
            -- Patching an empty object leaves out the nulls.
            case when coalesce(new.limits, new."group", new.labels) is not null then nullif(json_patch('{}', json_object(
                'limits', json(nullif((
                    select json_group_array(json_patch('{}', json_object(
                        'name', json_extract(value, '$.name'),
                        'concurrency', json_extract(value, '$.concurrency'),
                        'rate', json_extract(value, '$.rate'),
                        'per', coalesce(json_extract(value, '$.per'), json_extract(value, '$.rate') > 0) * 1.0,
                        'ordered', json(case when json_extract(value, '$.ordered') then 'true' end),
                        'shared', json(case when json_extract(value, '$.shared') then 'true' end),
                        'cost', nullif(cast(cost as integer) + (cost > cast(cost as integer)), 1),
                        'on_failure', nullif(json_extract(value, '$.on_failure'), 'hold')
                    )))
                    from (select value, json_extract(value, '$.cost') as cost from json_each(new.limits) order by json_extract(value, '$.name'))
                ), '[]')),
                -- Joining makes it a plain string, even if a JSON function gave it.
                'group', new."group" || '',
                'weight', nullif(new.weight, 1),
                'labels', json(nullif((
                    select json_group_array(value) from (select distinct value from json_each(new.labels) order by value)
                ), '[]'))
            )), '{}') end as flow
        from {clock} limit 1
    ) given
    left join {queue} q on q.name = given.queue;

    select raise(abort, 'oarlock: append would drop the items of the waiting job: give a list, and the same append and encrypt as that job')
    from {placed} where drops_items;
    select raise(abort, 'oarlock: with what is appended, args exceed the limit of 1048576 bytes')
    from {job} where id = (select id from {placed} where accepted and new.append is not null)
        and length(cast(args as blob)) > 1048576;
end;
