"""The steps of Dockerfile.gpu that depend on what its base image holds. None needs a GPU or a driver."""

import argparse
import os
import subprocess
import sys
import tempfile
from configparser import ConfigParser
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

# Kept from pip's resolver: the base has a newer NCCL than its torch declares, which pip would not accept.
NOT_RESOLVED = {"vllm", "torch"}
# vLLM and transformers import lazily, so their bare names would pass with a dependency broken.
IMPORTS = """
from transformers import AutoConfig, AutoTokenizer
from vllm import AsyncLLMEngine
import flashinfer
import lorahost.cli
"""


def installed() -> dict[str, str]:
    """The version of each distribution. Of two with one name, that is the first on the path."""
    found = reversed(list(metadata.distributions()))
    return {canonicalize_name(one.name): one.version for one in found if one.name}


def run_python(*arguments: str, failure: str, **variables: str) -> None:
    if subprocess.run([sys.executable, *arguments], env=os.environ | variables).returncode:
        sys.exit(failure)


def missing_kernels() -> list[str]:
    """The packages of FlashInfer's prebuilt kernels that are absent, or made for another FlashInfer."""
    releases = {
        name: Version(version).public for name, version in installed().items() if "flashinfer" in name
    }
    if "flashinfer-python" not in releases:
        sys.exit("BASE has no flashinfer-python, which vLLM's CUDA build needs.")
    needed = ["flashinfer-cubin", "flashinfer-jit-cache"]
    if "flashinfer-jit-cache" in releases:
        # That package is only an index. The kernels are in its dependencies, one for each architecture.
        parts = map(Requirement, metadata.requires("flashinfer-jit-cache") or ())
        needed += [canonicalize_name(one.name) for one in parts if not one.marker or one.marker.evaluate()]
    return [name for name in needed if releases.get(name) != releases["flashinfer-python"]]


def add_kernels() -> None:
    if not missing_kernels():
        return
    # The command that `vllm download-kernels` wraps. vLLM's own command line fails without a GPU.
    run_python(
        *("-m", "flashinfer", "download-kernels"),
        failure=f"BASE lacks the prebuilt kernels in {', '.join(missing_kernels())}, and adding them failed.",
        # FlashInfer otherwise refuses to import beside the mismatched kernels that it is to replace.
        FLASHINFER_DISABLE_VERSION_CHECK="1",
    )
    if missing := missing_kernels():
        sys.exit(f"`flashinfer download-kernels` did not install a matching {', '.join(missing)}.")


def add_dependencies(setup_cfg: Path, lock: Path) -> None:
    """Installs the dependencies that the base lacks, at the lock's versions, and replaces none."""
    config = ConfigParser()
    config.read_string(setup_cfg.read_text())
    text = config["options"]["install_requires"] + config["options.extras_require"]["gpu"]
    declared = {canonicalize_name(one.name): one for one in map(Requirement, filter(None, text.splitlines()))}
    base = installed()
    for name, wanted in declared.items():
        if name in base and not wanted.specifier.contains(base[name], prereleases=True):
            sys.exit(f"lorahost needs {wanted}, and BASE has {base[name]}. Build on another BASE.")

    locked = dict(line.split("==") for line in lock.read_text().splitlines() if not line.startswith("#"))
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        constraints.writelines(f"{name}=={version}\n" for name, version in (locked | base).items())
        constraints.flush()
        run_python(
            *("-m", "pip", "install", "--constraint", constraints.name),
            *(str(wanted) for name, wanted in declared.items() if name not in NOT_RESOLVED),
            failure="pip could not add lorahost's locked dependencies beside the packages in BASE.",
        )


def check_imports() -> None:
    run_python("-c", IMPORTS, failure="The image cannot import transformers, vLLM, FlashInfer or lorahost.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    steps = parser.add_subparsers(required=True)
    steps.add_parser("add-kernels").set_defaults(step=add_kernels)
    steps.add_parser("check-imports").set_defaults(step=check_imports)
    dependencies = steps.add_parser("add-dependencies")
    dependencies.add_argument("setup_cfg", type=Path)
    dependencies.add_argument("lock", type=Path)
    dependencies.set_defaults(step=add_dependencies)
    arguments = vars(parser.parse_args())
    arguments.pop("step")(**arguments)


if __name__ == "__main__":
    main()
