"""Embedding, reranking and classifying. These need the `trainers` extra, and run by scripts/test-tasks."""
