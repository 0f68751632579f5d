"""What vLLM and lorahost run on a GPU: checks for it, and a rig that runs them on a CPU."""

RIG = "tests.gpu_path.rig"
# The rig's variables. The target of a patch to leave out, to see that a check then fails.
WITHOUT_PATCH = "RIG_WITHOUT_PATCH"
# A file that gets a line for each step, with the kernels that it launched.
KERNEL_LOG = "RIG_KERNEL_LOG"
