"""Compiles tensor IR into programs, and serves them while they run."""
