"""The worker and the kernels that only a CPU uses."""
