-- name: try_lock_keys
select true
