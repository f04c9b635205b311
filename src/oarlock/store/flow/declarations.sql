-- name: declarations_summed
-- Differs whenever a version is added, dropped or made the newest again.
select count(*), sum(published_at), max(published_at) from {declaration}

-- name: declarations_summed_for_writer
-- writes
-- On SQLite a transaction that has read cannot wait to write, so this takes the write lock first.
{@declarations_summed}

-- name: published_declarations
select task, version, options, args_schema, pieces, parameters, takes_more, published_at from {declaration}
order by task, published_at desc, version

-- name: declaration_ages
select task, version, {now} - seen_at from {declaration}

-- name: publish_declaration
insert into {declaration} as old (task, version, options, args_schema, pieces, parameters, takes_more, published_at, seen_at)
values (:task, :version, :options, :schema, :pieces, :parameters, :takes_more, {now}, {now})
on conflict (task, version) do update set
    seen_at = {now}, published_at = case when old.seen_at < {now} - :lapse then {now} else old.published_at end

-- name: drop_lapsed_declaration
delete from {declaration} where (task, version) in (
    select task, version from {declaration} where task = :task and version = :version and seen_at < {now} - :lapse
    {lock_or_skip}
)

-- name: withdraw_declarations
delete from {declaration} where task = coalesce(:task, task) returning task
