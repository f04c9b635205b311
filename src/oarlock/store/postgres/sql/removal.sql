-- name: removal_script
select 'drop schema "{schema}" cascade;'
