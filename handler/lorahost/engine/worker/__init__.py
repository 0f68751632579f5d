"""Code that runs in vLLM's worker processes, one for each rank."""
