"""Adapters inside a worker: host memory, slots, and the layers that apply them."""
