"""The tables of other queues, and the SQL interface that stands in for graphile-worker's."""
