"""A job's life: claims, outcomes, leases, keys, cancelling and retrying."""
