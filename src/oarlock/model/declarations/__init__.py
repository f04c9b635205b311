"""Tasks' declarations as they are published, for producers that do not have the tasks' code."""
