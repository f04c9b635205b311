-- name: announce
-- writes
select cast({announce}(array(select cast(value as bigint) from json_array_elements_text(cast(cast(:ids as text) as json)))) as text)

-- name: claim_from_lanes
-- writes
select * from {claim_from_lanes}(cast(:request as text), cast(:streams as text), cast(:labels as text))

-- name: wake_limits
-- writes
select {wake_limits}(cast(:since as double precision), cast(:count as integer), cast(:notify as boolean))

-- name: lock_limits
-- writes
select id, bound, cast(override as text), paused_until from unnest({lock_limits}(array(
    select value from json_array_elements_text(cast(cast(:ids as text) as json)) order by value collate "C"
))) where tid is not null

-- name: lock_audit
-- writes
select cast(pg_advisory_xact_lock(hashtext('oarlock limit audit of {schema}')) as text)

-- name: forget_idle_limits
delete from {limiter} where ctid = any(array(
    select ctid from {limiter} where {@limit_is_idle} and idle_at <= {now} - :linger limit :count {lock_or_skip}
))

-- name: separator_in_id
strpos(id, chr(31))

-- name: lock_key_rows
select given.* from rows(:keys as tenant text, key text) given cross join lateral (
    select from {job_key} where key = given.key and kind = 'key' and tenant = given.tenant {lock_or_skip}
) locked

-- name: key_holders
select {@key_holder_columns} from rows(:keys as tenant text, key text) given cross join lateral (
    select * from {job} where key = given.key and tenant = given.tenant and blocked_on is distinct from 'cancel' offset 0
) j

-- name: drop_keys
delete from {job_key} where ctid = any(array(
    select (select ctid from {job_key} where key = given.key and kind = 'key' and tenant = given.tenant)
    from rows(:keys as tenant text, key text) given
))
