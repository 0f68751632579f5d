"""Base models on storage: their config, their layout, and the sharded format."""
