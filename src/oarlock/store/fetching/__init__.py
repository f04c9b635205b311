"""Finding the next jobs for a worker, and the maintenance that makes jobs ready."""
