"""Declaring tasks and workflows, and what a running job can do."""
