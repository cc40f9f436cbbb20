"""kiln.explain and kiln.verify."""
