"""Runs a call eagerly, and notes its ops, its results and its backward pass."""
