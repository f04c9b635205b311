-- name: append_to_stream
insert into {stream_value} (job_id, position, run, value)
values (:id, coalesce((select max(position) from {stream_value} where job_id = :id), 0) + 1, :run, :value)

-- name: stream_values
select position, run, value from {stream_value} where job_id = :id and position > :after order by position limit :count

-- name: stream_lengths
select given.id, (select max(position) from {stream_value} where job_id = given.id) from rows(:ids as id bigint) given
