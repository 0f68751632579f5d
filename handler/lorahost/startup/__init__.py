"""From settings to a running service. Runs in the server, which starts its child processes here."""
