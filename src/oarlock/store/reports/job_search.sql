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

-- name: cause_columns
-- The last frame of a traceback is followed only by the message, so its end is enough, unless it is encrypted.
last_error, case when meta like '%"encrypted":%' then meta end as cipher, (
    select case
        when length(traceback) <= 3000 or traceback like '$enc:%' then traceback else substr(traceback, length(traceback) - 3000)
    end
    from {job_error} where job_id = listed.id and type = {@error_type} order by claim desc limit 1
) as traceback

-- name: is_copy_of_redone_job
-- Retrying a job cancels its copy, unless the copy was locked then, or was made by the first release.
coalesce(
    (select true from {job} where id = {@source_of_copy}),
    (select state <> 'failed' or {@is_replayed} from {history} where id = {@source_of_copy}),
    false
)
