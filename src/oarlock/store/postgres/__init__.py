"""PostgreSQL: its connections, its SQL and its migrations."""
