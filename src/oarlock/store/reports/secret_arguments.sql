-- name: declare_secrets
insert into {secret_argument} (task, name) select task, name from rows(:marks as task text, name text) given
where true on conflict do nothing

-- name: secret_arguments
select task, name from {secret_argument}

-- name: secret_marks_of
select id, task, meta from {job} where id in bigint[:ids]
