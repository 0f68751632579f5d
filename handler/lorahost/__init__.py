"""One base LLM with many LoRA fine-tunes. The only public Python module is `lorahost.djl`."""

__version__ = "0.2.0"
