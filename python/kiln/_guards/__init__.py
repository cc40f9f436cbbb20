"""Decides whether a call could read or do anything that a recorded one did not."""
