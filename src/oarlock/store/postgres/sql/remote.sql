-- name: leased_details
-- It does not write, but plans are pinned only in a transaction, and this runs for every lease.
-- writes
select id, created_at, retry, last_error, meta from {job} where id in bigint[:ids]
