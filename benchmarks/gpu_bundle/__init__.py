"""vLLM's CUDA build and lorahost's dependencies, packed small enough to carry to an offline H100."""
