"""One program per system, run in the system's own environment. See `protocol`."""
