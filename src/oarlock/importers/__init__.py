"""Arriving from elsewhere: imports from other queues, and the move from SQLite to PostgreSQL."""
