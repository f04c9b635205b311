-- name: shared_context
select shared_context from {workflow_step} where workflow_id = :id and name = :name

-- name: graph_of
select args from {job} where id = :id union all select args from {history} where id = :id

-- name: results_at
select name, result from {workflow_step} where workflow_id = :id and revision <= :revision and result is not null
order by revision
