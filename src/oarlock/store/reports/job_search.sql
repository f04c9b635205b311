-- name: is_troubled
-- Spelled as in the index job_troubled.
(last_error is not null or substr(meta, 1, 17) = '{"dead_letter_of"')

-- name: is_gated
(state = 'ready' and lane is not null and coalesce((select gate <> '' from {lane} l where l.id = listed.lane), false))

-- name: any_imported
-- A SQLite file keeps its own identity there too.
select 1 from {imported} where origin <> 'sqlite' limit 1
