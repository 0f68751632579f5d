"""Child processes: starting them from a fork server, and ending them with their parent."""
