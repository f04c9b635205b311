-- name: gate_of_sample
-- The limit that the lane `sample.lane` waits for. Its newest marker has the last word.
(select gate from {lane} where id = sample.lane order by opened_at desc limit 1)

-- name: lock_jobs_of_lane
select id, queue, task, tenant, flow from {job}
where state = 'ready' and lane = :lane and (rank, run_at, id) >= (:rank, :run_at, :id)
order by rank, run_at, id limit :count {lock_or_skip}

-- name: move_to_lane
update {job} set lane = :lane where id in bigint[:ids]

-- name: lane_heads
select lane, id, coalesce({@is_workflow}, false) from {job} where id {among}(
    select (select id from {job} where state = 'ready' and lane = given.id order by rank, run_at, id limit 1)
    from rows(:lanes as id text) given
){once}

-- name: join_lines
insert into {line} (limit_id, job_id) select * from rows(:places as limit_id text, job_id bigint) given
where true on conflict do nothing

-- name: leave_line
delete from {line} where limit_id = :limit_id and job_id = :job_id

-- name: drop_markers
delete from {lane} where id in text[:ids]
