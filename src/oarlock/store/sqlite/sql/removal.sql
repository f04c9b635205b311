-- name: removal_script
-- Whatever shares the prefix of the table of migrations.
select 'drop ' || type || ' "' || name || '";' from sqlite_master
where type in ('table', 'view') and name glob substr('{migration}', 1, length('{migration}') - 9) || '*'
