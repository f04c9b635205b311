class BenchmarkError(Exception):
    """A measurement could not be taken. The message says why."""
