"""Models that embed or classify: which task one has, and what turns its hidden states into a result."""
