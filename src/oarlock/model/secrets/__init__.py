"""Keeping values from being read: encryption at rest, and redaction on display."""
