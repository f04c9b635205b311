-- name: own_columns
-- Every column of every table, with the sequence that numbers it if it has one.
select c.relname, a.attname, coalesce(
    pg_get_serial_sequence(cast(cast(c.oid as regclass) as text), a.attname),
    substring(pg_get_expr(d.adbin, d.adrelid) from '^nextval\(''(.*)''')
)
from pg_class c
join pg_namespace n on n.oid = c.relnamespace
join pg_attribute a on a.attrelid = c.oid and a.attnum > 0 and not a.attisdropped and a.attgenerated = ''
left join pg_attrdef d on d.adrelid = c.oid and d.adnum = a.attnum
where n.nspname = '{schema}' and c.relkind = 'r'
order by c.relname, a.attnum

-- name: begin_move
begin isolation level read committed;
set local statement_timeout = 0; set local idle_in_transaction_session_timeout = 0;
set local lock_timeout = '30s'

-- name: advance_sequence
select setval(cast(cast(:name as text) as regclass), greatest(:last, pg_sequence_last_value(cast(:name as regclass))))

-- name: record_move
update {imported} set version = :digest, job_id = :last_job where origin = :origin and name = :name

-- name: add_key_rows
-- SQLite keeps no row for a key that a job holds, and `take_keys` needs one.
insert into {job_key} (tenant, kind, key, job_id)
select distinct tenant, 'key', key, 0 from {job} where key is not null on conflict do nothing
