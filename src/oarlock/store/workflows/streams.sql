-- name: append_to_stream
insert into {stream_value} (job_id, position, run, checkpoint_position, value)
select
    :id, coalesce(max(position), 0) + 1,
    coalesce(max(case when checkpoint_position >= cast(:redone_from as integer) then run + 1 else run end), 1),
    :checkpoint_position, :value
from (select position, run, checkpoint_position from {stream_value} where job_id = :id order by position desc limit 1) last

-- name: stream_values
select position, run, value from {stream_value} where job_id = :id and position > :after order by position limit :count

-- name: stream_lengths
select given.id, (select max(position) from {stream_value} where job_id = given.id) from rows(:ids as id bigint) given
