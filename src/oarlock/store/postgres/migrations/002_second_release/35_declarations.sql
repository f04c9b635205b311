-- Published declarations, and applying them for SQL producers. model/declarations/ explains the columns.

create table {declaration} (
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

-- What is wrong with the names and the outermost types of the arguments, if anything.
create function {misfit}(d {declaration}, args jsonb) returns text language sql stable as $$
    select format('argument %L is missing', name) from jsonb_each(d.parameters::jsonb) p (name, rule)
    where rule -> 'required' = 'true' and not args ? name
    union all
    select format(case when rule is null then 'it has no parameter %L' else 'argument %L has the wrong type' end, name)
    from jsonb_each(args) given (name, value), lateral (select d.parameters::jsonb -> name) p (rule)
    where case when rule is null then not d.takes_more and not starts_with(name, '_')
        else rule -> 'types' <> 'null' and not rule -> 'types' ? case jsonb_typeof(value)
            when 'string' then 'text' when 'boolean' then value::text
            when 'number' then case when strpos(value::text, '.') = 0 then 'integer' else 'real' end
            else jsonb_typeof(value)
        end
    end
    limit 1
$$;

-- A piece's part of an option's JSON, or null if it cannot be filled in.
create function {filled_piece}(piece jsonb, args jsonb) returns text language sql stable as $$
    select case
        when jsonb_typeof(piece) = 'string' then piece #>> '{}'
        when (args ? (piece #>> '{path,0}')) is not true then piece ->> 'default'
        when piece ? 'is_cost' then case when jsonb_typeof(value) = 'number' then ceil(value::numeric)::text end
        when jsonb_typeof(value) = 'string' then substr(left(value::text, -1), 2)
        when jsonb_typeof(value) in ('number', 'boolean') then initcap(value::text)
        when jsonb_typeof(value) = 'null' then 'None'
    end
    from (select args #> array(select jsonb_array_elements_text(piece -> 'path'))) found (value)
$$;

-- A job's options, with the declared ones where it gives none.
create function {with_declaration}(given text, args_text text) returns text language plpgsql stable as $$
declare
    d {declaration};
    options jsonb;
    args jsonb;
    complaint text;
    item record;
begin
    select * into d from {declaration} where task = given::json ->> 'task' order by published_at desc, version limit 1;
    if not found then
        return given;
    end if;
    -- jsonb cannot hold a NUL, and this copy is only looked at.
    args := replace({checked_args}(args_text), '\u0000', '\ufffd');
    complaint := {misfit}(d, args);
    perform
        {require}(d.options::jsonb -> 'encrypt' is distinct from 'true',
            format('%s is declared with encrypt, which SQL cannot do', d.task)),
        {require}(exists (select from {declaration} other where task = d.task and {misfit}(other, args) is null),
            format('the arguments do not fit the published declaration of %s: %s', d.task, complaint));
    options := jsonb_strip_nulls(given::jsonb);
    for item in
        select option, string_agg(filled, '' order by n) as filled, count(*) = count(filled) as is_whole
        from jsonb_each(d.pieces::jsonb - '{executor,secret,encrypt,job_set}'::text[]) declared (option, pieces),
            jsonb_array_elements(pieces) with ordinality p (piece, n), {filled_piece}(piece, args) filled
        where not options ? option and not (option = 'delay' and options ? 'run_at')
        group by option
    loop
        perform {require}(item.is_whole, format(
            'the declared %1$s of %2$s cannot be filled in from these arguments: give %1$s too', item.option, d.task));
        options := options || jsonb_build_object(item.option, item.filled::jsonb);
    end loop;
    return options;
end $$;

-- Job n has options[n] and args[n]. Options that many jobs share are checked once.
create or replace function {enqueue_all}(options text[], args text[]) returns table (id bigint, created boolean)
language plpgsql as $$
declare
    specs text;
    picks text;
begin
    if cardinality(options) = 0 then
        return;
    end if;
    if exists (select from {declaration}) then
        options := array(select {with_declaration}(given, own) from unnest(options, args) job (given, own));
    end if;
    select json_agg({spec_from_json}(given::json) order by given) into specs
    from (select distinct given collate "C" as given from unnest(options) given) kinds;
    select array_agg(pick order by n) into picks
    from (
        select n, dense_rank() over (order by given collate "C") as pick from unnest(options) with ordinality u (given, n)
    ) jobs;
    return query
    select abs(signed::bigint), signed::bigint > 0 from json_array_elements_text({put_many}(
        specs, picks, array_to_string(array(select {checked_args}(each) from unnest(args) each), chr(30)), {wakes}()
    )::json) signed;
end $$;

create or replace function {enqueue}(
    task text,
    args anycompatible default '{}'::text,
    queue text default null,
    priority integer default null,
    delay double precision default null,
    run_at timestamptz default null,
    retry json default null,
    timeout double precision default null,
    expires double precision default null,
    key text default null,
    on_conflict text default null,
    key_while text default null,
    append text default null,
    debounce double precision default null,
    max_wait double precision default null,
    throttle double precision default null,
    idempotency_key text default null,
    limits json default null,
    "group" text default null,
    weight integer default null,
    tenant text default null,
    labels text[] default null,
    dead_letter text default null,
    retention double precision default null
) returns bigint language plpgsql as $$
begin
    if exists (select from {declaration} d where d.task = enqueue.task) then
        return placed.id from (
            select
                task, queue, priority, delay, run_at, retry, timeout, expires, key, on_conflict, key_while, append,
                debounce, max_wait, throttle, idempotency_key, limits, "group", weight, tenant, labels, dead_letter,
                retention
        ) given, {enqueue_all}(array[to_json(given)::text], array[args::text]) placed;
    end if;
    return ({put}(
        {checked_spec}(
            task, queue, priority, delay, run_at, retry, timeout, expires, key, on_conflict, key_while, append,
            debounce, max_wait, throttle, idempotency_key, limits, "group", weight, tenant, labels, dead_letter,
            retention),
        {checked_args}(args::text), {wakes}()
    )).id;
end $$;
