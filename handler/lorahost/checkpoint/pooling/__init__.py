"""Models that embed or classify: what turns their hidden states into a result."""
