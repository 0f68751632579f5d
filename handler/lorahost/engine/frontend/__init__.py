"""The server process's side of vLLM: tokenising, sending requests, and reading their outputs."""
