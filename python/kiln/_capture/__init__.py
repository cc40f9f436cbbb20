"""Kiln's own capture: records an eager call, and replays it for as long as its guards hold."""
