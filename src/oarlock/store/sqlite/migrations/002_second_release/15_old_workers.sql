-- A worker of version 1 does not count the jobs that it starts under a limit, so it must claim no more. Its search
-- for work fails, because it names the index `lane_open`. It may finish the jobs that it has, which reads
-- `limit_lane`, and `limits.audit` corrects the counters.
drop table {limit_lane};
create view {limit_lane} (limit_id, lane, lap_lane) as select null, null, null where false;

-- Such a worker cannot start, and loses its lease once it has no job left, which ends its process.
create trigger {refuse_old_worker} before insert on {lease} when new.kind = 'worker' and new.schema_version is null
begin
    select raise(abort, 'this worker is older than the database''s schema: upgrade Oarlock');
end;

create trigger {retire_old_worker} before update on {lease} when new.kind = 'worker' and new.schema_version is null
begin
    select raise(ignore) where not exists (select 1 from {job} where state = 'running' and lease = new.id);
end;
