"""Imports from other queues, and the move from SQLite to PostgreSQL."""
