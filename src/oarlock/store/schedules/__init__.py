"""Stored schedules, and firing them."""
