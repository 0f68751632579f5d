"""Behind every route: from an adapter's name to a loaded version. Runs in the server, without vLLM."""
