"""Finds out at start-up where vLLM's loader puts each weight, and which layers its model calls."""
