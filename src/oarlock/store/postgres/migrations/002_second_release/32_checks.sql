-- The checks of SQL producers that gain lists of delays, costs and `on_failure`.

create or replace function {checked_retry}(retry json) returns text language plpgsql strict as $$
declare
    r record;
begin
    perform {require_fields}('retry', retry, array['attempts', 'delay', 'backoff', 'factor', 'max_delay', 'jitter']);
    select * into r from json_to_record(retry) as (
        attempts integer, delay json, backoff text,
        factor double precision, max_delay double precision, jitter double precision);
    if json_typeof(r.delay) = 'array' then
        perform
            {require}(json_array_length(r.delay) between 1 and 100, 'a retry can list 1 to 100 delays'),
            {require}(
                coalesce(r.backoff, 'exponential') = 'exponential' and coalesce(r.factor, 2) = 2
                    and coalesce(r.max_delay, 21600) = 21600,
                'a list of retry delays cannot be combined with backoff, factor or max_delay');
        r.delay := json_agg({checked_number}('retry delay', coalesce(value::float8, -1), 0))
        from json_array_elements_text(r.delay);
    else
        r.delay := to_json({checked_number}('retry delay', (r.delay #>> '{}')::float8, 0));
    end if;
    perform
        {checked_number}('retry attempts', r.attempts, 1),
        {checked_number}('retry factor', r.factor, 1, 1000), {checked_number}('retry max_delay', r.max_delay, 0),
        {checked_number}('retry jitter', r.jitter, 0, 1),
        {require}(r.backoff in ('exponential', 'linear', 'fixed'), 'retry backoff must be exponential, linear or fixed');
    return json_strip_nulls(to_json(r));
end $$;

create or replace function {checked_limits}(limits json) returns json language plpgsql strict as $$
declare
    checked json;
begin
    perform {require}(json_typeof(limits) = 'array', 'limits must be a JSON array');
    perform {require_fields}(
        'a limit', value, array['name', 'concurrency', 'rate', 'per', 'ordered', 'shared', 'cost', 'on_failure'])
    from json_array_elements(limits);
    with given as (
        select
            {checked_name}('a limit''s name', coalesce(name, '')) as name,
            {checked_number}('a limit''s concurrency', concurrency, 1)::integer as concurrency,
            {checked_number}('a limit''s rate', rate, 1)::integer as rate,
            {checked_number}('a limit''s per', coalesce(per, sign(rate)), 0.000001) as per,
            nullif(ordered, false) as ordered, nullif(shared, false) as shared,
            nullif(ceil({checked_number}('a limit''s cost', cost, 0, 2147483647))::integer, 1) as cost,
            nullif(on_failure, 'hold') as on_failure
        from json_to_recordset(limits) as (
            name text, concurrency integer, rate integer, per double precision, ordered boolean, shared boolean,
            cost double precision, on_failure text)
    )
    select json_agg(given order by name collate "C") into checked from given;
    perform
        {require}(count(*) <= 16, 'a job can have at most 16 limits'),
        {require}(count(*) = count(distinct name), 'two limits have the same name'),
        {require}(count(ordered) <= 1, 'a job can have only one ordered limit'),
        {require}(bool_and(num_nonnulls(concurrency, rate, ordered) > 0), 'a limit needs concurrency, rate or ordered'),
        {require}(bool_and(per is null or rate is not null), 'a limit has per but no rate'),
        {require}(bool_and(ordered is null or coalesce(concurrency, 1) = 1), 'an ordered limit runs one job at a time'),
        {require}(bool_and(ordered is null or cost is null), 'an ordered limit has no cost'),
        {require}(bool_and(cost <= least(concurrency, rate)), 'a job costs more than its limit can ever fit'),
        {require}(bool_and(on_failure is null or (on_failure = 'continue' and ordered is not null)),
            'on_failure must be hold or continue, and needs an ordered limit')
    from json_to_recordset(checked) as (
        name text, concurrency integer, rate integer, per real, ordered boolean, cost integer, on_failure text);
    return checked;
end $$;
