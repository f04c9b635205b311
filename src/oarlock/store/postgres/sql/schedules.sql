-- name: try_lock_keys
-- writes
select {try_lock_keys}(cast(:specs as text))
