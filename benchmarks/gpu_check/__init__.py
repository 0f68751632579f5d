"""`scripts/gpu-check`: exactness and speed on a GPU, in one report."""
