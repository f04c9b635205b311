-- name: endings_of
select id, cast(null as text), cast(null as text), cast(null as text), cast(null as text), cast(null as text)
from {job} where id in bigint[:ids]
union all
select id, state, result, reason, last_error, meta from {history} where id in bigint[:ids]
