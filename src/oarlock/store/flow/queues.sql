-- name: configured_queues
select name, priority, expires, timeout, retention, retry, dead_letter from {queue}

-- name: lock_queue
insert into {queue} (name) values (:name) on conflict (name) do update set name = excluded.name
returning priority, expires, timeout, retention, retry, dead_letter

-- name: save_queue
update {queue} set
    priority = :priority, expires = :expires, timeout = :timeout, retention = :retention, retry = :retry,
    dead_letter = :dead_letter
where name = :name

-- name: drop_queue
delete from {queue} where name = :name
