-- name: save_checkpoint
-- writes
select {record_checkpoint}(
    cast(:id as bigint), cast(:claim as integer), cast(:name as text), cast(:kind as text), cast(:value as text),
    cast(:position as integer), cast(:undo as text)
)
