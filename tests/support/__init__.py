"""Fixtures that stand in for the outside world: a database server and an unreliable network."""
