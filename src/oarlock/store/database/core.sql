-- name: now
select {now}

-- name: schema_version
select max(version), max(oldest_reader) from {migration}

-- name: leave_hints
insert into {hint} (at, kind, subject)
select {now} + delay, kind, subject from rows(:hints as kind text, subject text, delay double precision) given

-- name: take_hints
-- Newest first, so that a backlog does not hold up a workflow started just now. `limits.wake` takes those left out.
delete from {hint} where id {among}(
    select id from {hint} where at between :since and {now} and kind not in ('limit', 'release')
    order by at desc limit :count {lock_or_skip}
){once}
returning kind, subject

-- name: due_hints
select id, kind, subject from {hint} where at between :since and {now} and kind not in ('limit', 'release')
order by at desc limit :count

-- name: take_hint
delete from {hint} where id {among}(select id from {hint} where id = :id {lock_or_skip}){once} returning kind, subject

-- name: put_off_hint
update {hint} set at = {now} + :delay where id = :id

-- name: promote_due
update {job} set state = 'ready' where id {among}(
    select id from {job} where state = 'scheduled' and run_at between :since and {now}
    order by run_at limit :count {lock_or_skip}
){once}
returning id, lane

-- name: any_expired
select 1 from {job} where expires_at between :since and {now} and lease is null order by expires_at limit 1

-- name: lock_expired
select {@job_columns} from {job} where expires_at between :since and {now} and lease is null
order by expires_at limit :count {lock_or_skip}

-- name: any_prunable
select 1 from {history} where delete_at between :since and {now} order by delete_at limit 1

-- name: lock_prunable
select id, delete_at from {history} where delete_at between :since and {now}
order by delete_at limit :count {lock_or_skip}
