"""Merges prepared adapters into one more prepared adapter."""
