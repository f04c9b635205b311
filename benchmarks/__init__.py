"""Oarlock and its peers, measured side by side. Start with `python -m benchmarks --help`."""
