"""Multi-step work on ordinary jobs: declared graphs, and durable steps inside a task."""
