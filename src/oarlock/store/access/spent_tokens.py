"""Tokens that are good only until they are spent, on every server: a form's id, and a session's."""

from oarlock.store.database.operation import Op, column, query

PRUNED = 100


def spend(token: str, seconds: float) -> Op[bool]:
    """Remember the token for `seconds`. False if it had been spent already."""
    yield query("prune_spent_tokens", count=PRUNED)
    return bool((yield query("spend_token", id=token, seconds=seconds)))


def refund(token: str) -> Op[None]:
    yield query("refund_token", id=token)


def save_outcome(token: str, outcome: str) -> Op[None]:
    yield query("save_token_outcome", id=token, outcome=outcome)


def outcome_of(token: str) -> Op[str | None]:
    """None if the token is not spent, and "" if no outcome has been saved for it."""
    return next(iter((yield from column("token_outcome", id=token))), None)
