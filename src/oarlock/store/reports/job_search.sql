-- name: is_troubled
-- Jobs that have had an error, and dead-letter copies. Spelled as in the partial index job_troubled, so that
-- it applies.
(last_error is not null or substr(meta, 1, 17) = '{"dead_letter_of"')

-- name: is_gated
(state = 'ready' and lane is not null and coalesce(
    (select gate <> '' from {lane} l where l.id = listed.lane order by opened_at desc limit 1), false))

-- name: any_imported
-- The row with origin 'sqlite' is a SQLite file's own identity, not an imported job.
select 1 from {imported} where origin <> 'sqlite' limit 1
