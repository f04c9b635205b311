-- name: leave_tally
insert into {tally} (at, counts) values ({now}, :counts)
