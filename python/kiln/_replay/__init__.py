"""Compiles recordings, and runs their programs in place of a call."""
