"""The CPU's compiled kernel. Without a C compiler with OpenMP the install goes on, and torch stands in."""

from setuptools import Extension, setup

SOURCES = "handler/lorahost/engine/worker/cpu/csrc"

setup(
    ext_modules=[
        # A plain library for ctypes, so it needs neither Python's headers nor torch's.
        Extension(
            "lorahost.engine.worker.cpu._kernels",
            [f"{SOURCES}/low_rank.c"],
            depends=[f"{SOURCES}/low_rank_tile.h"],
            extra_compile_args=["-O3", "-fopenmp", "-ffp-contract=fast"],
            extra_link_args=["-fopenmp"],
            optional=True,
        )
    ]
)
