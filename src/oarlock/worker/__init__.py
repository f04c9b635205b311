"""Claiming and running jobs. See docs/architecture.md."""
