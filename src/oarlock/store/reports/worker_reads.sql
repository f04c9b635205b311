-- name: workers
select
    id, about, started_at, renewed_at, renewed_at + period > {now},
    (select count(*) from {job} where state = 'running' and lease = l.id)
from {lease} l where kind = 'worker' order by id

-- name: lease_kind
select kind from {lease} where id = :id

-- name: queues_leased_remotely
select (select queue from {job} where state = 'running' and lease = held.id limit 1)
from (select id, kind from {lease} order by id desc limit :count) held where kind = 'remote'

-- name: encrypted_jobs
-- One job stands for each lane, whose jobs all have one key.
select queue, task, min(meta) from {job} where meta like '%"encrypted":"%' and lease is null group by queue, task, lane
