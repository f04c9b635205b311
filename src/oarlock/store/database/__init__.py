"""Connections, transactions, statements, migrations and wake-ups."""
