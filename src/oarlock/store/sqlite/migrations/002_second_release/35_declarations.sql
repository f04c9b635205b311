-- Published declarations, and applying them for SQL producers. model/declarations/ explains the columns.

create table {declaration} (
    task text not null,
    version text not null,
    published_at real not null,
    seen_at real not null,
    takes_more integer not null,
    options text not null,
    args_schema text not null,
    pieces text not null,
    parameters text not null,
    primary key (task, version)
);

drop trigger {enqueue_job};
create trigger {enqueue_job} instead of insert on {enqueue}
begin
    select case
        when typeof(coalesce(new.args, '{}')) <> 'text' or not json_valid(coalesce(new.args, '{}'))
            then raise(abort, 'oarlock: args must be a JSON object')
        when json_extract(options, '$.encrypt')
            then raise(abort, 'oarlock: the task is declared with encrypt, which SQL cannot do')
        when not exists (
            select 1 from {declaration} d where task = new.task and not exists (
                select 1 from json_each(d.parameters) p
                where json_extract(p.value, '$.required') and p.key not in (select key from json_each(new.args))
            ) and not exists (
                select 1 from json_each(new.args) given left join json_each(d.parameters) p on p.key = given.key
                where case when p.key is null then not d.takes_more and substr(given.key, 1, 1) <> '_'
                    else json_type(p.value, '$.types') = 'array'
                        and given.type not in (select value from json_each(p.value, '$.types'))
                end
            )
        ) then raise(abort, 'oarlock: the arguments do not fit the published declaration of the task: one is missing, unknown or of the wrong type')
    end
    from (select options from {declaration} where task = new.task order by published_at desc, version limit 1);

    insert into {enqueue_as_given}
    select
        new.task, new.args,
        coalesce(new.queue, json_extract(declared, '$.queue')),
        coalesce(new.priority, json_extract(declared, '$.priority')),
        coalesce(new.delay, case when new.run_at is null then json_extract(declared, '$.delay') end), new.run_at,
        coalesce(new.retry, json_extract(declared, '$.retry')),
        coalesce(new.timeout, json_extract(declared, '$.timeout')),
        coalesce(new.expires, json_extract(declared, '$.expires')), coalesce(new.key, json_extract(declared, '$.key')),
        coalesce(new.on_conflict, json_extract(declared, '$.on_conflict')),
        coalesce(new.key_while, json_extract(declared, '$.key_while')),
        coalesce(new.append, json_extract(declared, '$.append')),
        coalesce(new.debounce, json_extract(declared, '$.debounce')),
        coalesce(new.max_wait, json_extract(declared, '$.max_wait')),
        coalesce(new.throttle, json_extract(declared, '$.throttle')),
        coalesce(new.idempotency_key, json_extract(declared, '$.idempotency_key')),
        coalesce(new.limits, json_extract(declared, '$.limits')),
        coalesce(new."group", json_extract(declared, '$.group')),
        coalesce(new.weight, json_extract(declared, '$.weight')),
        coalesce(new.tenant, json_extract(declared, '$.tenant')),
        coalesce(new.labels, json_extract(declared, '$.labels')),
        coalesce(new.dead_letter, json_extract(declared, '$.dead_letter')),
        coalesce(new.retention, json_extract(declared, '$.retention'))
    from (
        select json_group_object(option.key, json((
            select group_concat(coalesce(case
                when type = 'text' then value
                when json_type(new.args, json_extract(value, '$.root')) is null then json_extract(value, '$.default')
                else (
                    select case
                        when json_extract(piece.value, '$.is_cost') then case when kind in ('integer', 'real')
                            then cast(found as integer) + (found > cast(found as integer)) end
                        when kind = 'text' then substr(json_quote(found || ''), 2, length(json_quote(found || '')) - 2)
                        when kind in ('integer', 'real') then found
                        when kind = 'true' then 'True' when kind = 'false' then 'False' when kind = 'null' then 'None'
                    end
                    from (
                        select json_type(new.args, json_extract(piece.value, '$.json_path')) as kind,
                            json_extract(new.args, json_extract(piece.value, '$.json_path')) as found
                    )
                )
            end, raise(abort, 'oarlock: a declared key, limit, group, tenant or label cannot be filled in from these arguments: give it too')), '')
            from json_each(option.value) piece
        ))) as declared
        from json_each((select pieces from {declaration} where task = new.task order by published_at desc, version limit 1)) option
        where case option.key
            when 'key' then new.key when 'idempotency_key' then new.idempotency_key when 'group' then new."group"
            when 'tenant' then new.tenant when 'labels' then new.labels when 'limits' then new.limits
        end is null
    );
end;
