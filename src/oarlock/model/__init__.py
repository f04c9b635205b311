"""Records and rules that do no I/O."""
