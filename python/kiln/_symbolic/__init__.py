"""Stand-ins for the sizes, numbers and logs that vary between calls."""
