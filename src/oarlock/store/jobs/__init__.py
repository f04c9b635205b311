"""A job's life once it is enqueued: outcomes, leases, keys, cancelling, retrying and dead letters."""
