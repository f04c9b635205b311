-- name: error_type
coalesce(split_part(last_error, ': ', 1), '')

-- name: source_of_copy
cast(substring(listed.meta from '^."dead_letter_of".([0-9]+)[^0-9]') as bigint)
