-- name: step_marks
select workflow_id, name, state, first_job from {workflow_step} where workflow_id in bigint[:ids]

-- name: ended_children
select parent_id, count(*) from {history} where parent_id in bigint[:ids] group by parent_id
