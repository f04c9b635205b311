-- name: free_pages
select auto_vacuum = 2, freelist_count from pragma_auto_vacuum, pragma_freelist_count

-- name: return_page
-- writes
-- One page at a time: the sqlite3 module steps a statement that has no columns only once.
pragma incremental_vacuum(1)

-- name: journal_mode
pragma journal_mode

-- name: catalog_objects
select type, name, tbl_name, sql from sqlite_master where sql is not null and name not like 'sqlite!_%' escape '!'
