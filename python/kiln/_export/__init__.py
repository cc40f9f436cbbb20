"""Writes and loads .kiln packages."""
