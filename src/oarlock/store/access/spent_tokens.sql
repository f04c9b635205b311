-- name: spend_token
insert into {spent_token} (id, expires_at) values (:id, {now} + :seconds) on conflict do nothing returning id

-- name: prune_spent_tokens
delete from {spent_token} where id {among}(
    select id from {spent_token} where expires_at < {now} order by expires_at limit :count {lock_or_skip}
){once}

-- name: refund_token
delete from {spent_token} where id = :id

-- name: save_token_outcome
update {spent_token} set outcome = :outcome where id = :id

-- name: token_outcome
select coalesce(outcome, '') from {spent_token} where id = :id
