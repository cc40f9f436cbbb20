"""kiln.compile, for functions and for modules."""
