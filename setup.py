"""The CPU's compiled kernels. Without a C compiler with OpenMP the install goes on, and torch stands in."""

from glob import glob

from setuptools import Extension, setup

SOURCES = "handler/lorahost/engine/worker/cpu/csrc"

setup(
    ext_modules=[
        # A plain library for ctypes, so it needs neither Python's headers nor torch's.
        Extension(
            "lorahost.engine.worker.cpu._kernels",
            [f"{SOURCES}/kernels.c"],
            depends=sorted(glob(f"{SOURCES}/*.h")),
            # Python's own flags have -fwrapv, which costs the inner loops instructions for each index.
            extra_compile_args=["-O3", "-fopenmp", "-ffp-contract=fast", "-fno-wrapv"],
            extra_link_args=["-fopenmp"],
            optional=True,
        )
    ]
)
