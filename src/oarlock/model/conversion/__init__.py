"""Turning annotated values into JSON and back, without loss."""
