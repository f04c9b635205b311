-- name: subscribe
insert into {subscription} (event, task, options) values (:event, :task, :options)
on conflict (event, task) do update set options = excluded.options

-- name: unsubscribe
delete from {subscription} where event = :event and task = :task returning task

-- name: subscriptions
select event, task, options from {subscription} order by event, task

-- name: subscriptions_to
-- writes
-- Marked so that SQLite's write lock is taken first: a caller's read cannot always become a write.
select event, task, options from {subscription} where event = :event order by task
