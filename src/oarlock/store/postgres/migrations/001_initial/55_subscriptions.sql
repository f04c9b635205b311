-- `options` is a JSON object of the named parameters of `enqueue`.
create table {subscription} (
    event text collate "C" not null,
    task text collate "C" not null,
    options text not null,
    primary key (event, task)
);

create function {subscribe}(event text, task text, options json default '{}') returns void
language plpgsql as $$
begin
    perform {require}(json_typeof(options) = 'object', 'options must be a JSON object');
    perform {require}(not options::jsonb ?| array['task', 'run_at'], 'a subscription takes neither task nor run_at');
    perform {spec_from_json}((options::jsonb || jsonb_build_object('task', task))::json);
    insert into {subscription} values ({checked_name}('event', coalesce(event, '')), task, options)
    on conflict on constraint subscription_pkey do update set options = excluded.options;
end $$;

create function {unsubscribe}(event text, task text) returns boolean language plpgsql as $$
begin
    delete from {subscription} s where s.event = unsubscribe.event and s.task = unsubscribe.task;
    return found;
end $$;

create function {publish}(event text, args anycompatible default '{}'::text, tenant text default null)
returns table (id bigint, created boolean) language plpgsql as $$
declare
    stored text := {checked_args}(args::text);
    all_options text[] := array(
        select s.options::jsonb || jsonb_strip_nulls(jsonb_build_object('task', s.task, 'tenant', publish.tenant))
        from {subscription} s where s.event = publish.event order by s.task);
begin
    perform {checked_name}('event', coalesce(event, ''));
    return query select * from {enqueue_all}(all_options, array_fill(stored, array[cardinality(all_options)]));
end $$;
