-- name: shared_context
select shared_context from {workflow_step} where workflow_id = :id and name = :name
