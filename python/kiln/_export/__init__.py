"""Makes a package of a module or of an exported program."""
