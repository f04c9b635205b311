"""Reading for people: the job search, a reader for each kind of record, counts and doctor's checks."""
