"""Prepared adapters by digest: on the disk, in host memory and in device slots."""
