"""Declared workflows, and the checkpoints and waits of durable tasks."""
