-- name: create_clock_shift
create table {clock_shift} as select cast(0 as double precision) as seconds

-- name: shift_clock
update {clock_shift} set seconds = seconds + cast(:seconds as double precision)

-- name: shift_declarations
update {schedule} set declared_at = declared_at + cast(:seconds as double precision) where declared_at is not null

-- name: next_timers
select
    {now},
    (select min(wake_at) from {schedule}),
    (select min(run_at) from {job} where state = 'scheduled'),
    (select min(expires_at) from {job} where expires_at is not null and lease is null),
    (select min(at) from {hint})
