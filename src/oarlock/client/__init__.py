"""A database and what can be asked of it: `Job`, `app.jobs`, `app.queues` and the rest."""
