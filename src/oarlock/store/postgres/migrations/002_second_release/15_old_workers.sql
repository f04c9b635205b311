-- A worker of version 1 does not count the jobs that it starts under a limit, so it must claim no more.
-- It may finish the jobs that it has: `archive` takes its arguments, and `limits.audit` corrects the rest.

create function {survey}(since double precision, with_streams boolean) returns void language plpgsql as $$
begin
    raise exception 'this worker is older than the database''s schema, and takes no more jobs: upgrade Oarlock'
        using errcode = 'object_not_in_prerequisite_state';
end $$;

-- Such a worker cannot start, and loses its lease once it has no job left, which ends its process.
create function {refuse_old_worker}() returns trigger language plpgsql as $$
begin
    if tg_op = 'INSERT' then
        raise exception 'this worker is older than the database''s schema: upgrade Oarlock';
    end if;
    return case when exists (select from {job} where state = 'running' and lease = new.id) then new end;
end $$;

create trigger refuse_old_worker before insert or update on {lease}
for each row when (new.kind = 'worker' and new.schema_version is null) execute function {refuse_old_worker}();
