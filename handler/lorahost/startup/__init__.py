"""From settings to a running service, with everything that can overlap overlapping."""
