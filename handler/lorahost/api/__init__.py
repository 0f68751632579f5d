"""Wire formats and routes. Runs in the server process, and imports no vLLM."""
