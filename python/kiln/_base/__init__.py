"""Errors, options, counts and places in the user's code."""
