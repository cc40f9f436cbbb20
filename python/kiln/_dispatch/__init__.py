"""Chooses, for each call, between replaying it, recording it and running it in Python."""
