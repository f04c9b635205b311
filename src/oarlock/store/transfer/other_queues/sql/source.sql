-- name: begin_snapshot
-- Row security would hide jobs without a word. Turned off, it raises an error for a role it applies to.
begin isolation level repeatable read read only;
set local row_security = off; set local timezone = 'UTC'; set local extra_float_digits = 1;
set local statement_timeout = 0; set local idle_in_transaction_session_timeout = 0;
set local cursor_tuple_fraction = 1; set local jit = off

-- name: find_table
select 1 from pg_class c join pg_namespace n on n.oid = c.relnamespace
where n.nspname = '{schema}' and c.relname = :name and c.relkind in ('r', 'p')
