"""Reading for people: the job search, counts, rollups and doctor's findings."""
