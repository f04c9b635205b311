-- name: error_type
coalesce(substr(last_error, 1, instr(last_error || ': ', ': ') - 1), '')

-- name: source_of_copy
json_extract(listed.meta, '$.dead_letter_of')
