"""Everything that speaks SQL. See docs/architecture.md."""
